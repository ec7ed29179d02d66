"""Does every scheduler worker see aggregate changes that were made at once?

The probes of the same races boot servers, and so reach whichever workers
they happen to. These ask each worker, and build nothing.
"""

from __future__ import annotations

from lab.trials import views
from lab.trials.stage import Stage
from nova_saferaces.probes.cloud import at_once
from nova_saferaces.probes.races.base import Observation

_KEYS = 10


def add_hosts(stage: Stage) -> Observation:
    """Add every host to one aggregate at once."""
    hosts = stage.lab.names('compute')
    aggregate = stage.aggregate()
    at_once(lambda h: stage.change(aggregate, 'add_host', host=h), hosts)
    return views.all_see(stage, aggregate.extra_specs, hosts)


def remove_hosts(stage: Stage) -> Observation:
    """Remove every host from one aggregate at once."""
    hosts = stage.lab.names('compute')
    aggregate = stage.aggregate(hosts)
    at_once(lambda h: stage.change(aggregate, 'remove_host', host=h), hosts)
    return views.all_see(stage, aggregate.extra_specs, [])


def set_metadata(stage: Stage) -> Observation:
    """Set ten keys of one aggregate at once."""
    hosts = stage.lab.names('compute')[:1]
    aggregate = stage.aggregate(hosts)
    keys = [f'{aggregate.uuid}-{n}' for n in range(_KEYS)]
    at_once(
        lambda k: stage.change(
            aggregate, 'set_metadata', metadata={k: 'true'}
        ),
        keys,
    )
    needs = {f'aggregate_instance_extra_specs:{key}': 'true' for key in keys}
    return views.all_see(stage, needs, hosts)
