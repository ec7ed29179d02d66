"""Asks every scheduler worker which hosts it has in an aggregate."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from nova import exception

from lab.trials.stage import Stage
from nova_saferaces.probes.races.base import Observation

# More than half of any host's disk, so that no host takes two servers.
_ONE_TO_A_HOST = {'resources:DISK_GB': '1500'}


def all_see(
    stage: Stage, extra_specs: Mapping[str, str], members: Sequence[str]
) -> Observation:
    """Whether a server for each member goes to just those hosts."""
    if len(members) > 1:
        extra_specs = {**extra_specs, **_ONE_TO_A_HOST}
    answers: collections.Counter[str] = collections.Counter()
    for name in stage.lab.names('scheduler'):
        # RabbitMQ hands a queue's messages to its consumers in turn.
        for _ in range(stage.lab.services[name].workers):
            with Stage(stage.lab) as asking:
                request = asking.request(
                    count=len(members) or 1, extra_specs=extra_specs
                )
                try:
                    answer = stage.schedulers.select(request, name)
                except exception.NoValidHost:
                    seen = 'too few hosts' if len(members) > 1 else 'no host'
                else:
                    # Alternates too, as they passed the filters.
                    offered = {s.service_host for each in answer for s in each}
                    seen = _describe(sorted(offered))
            answers[seen] += 1
    text = ', '.join(f'{n} saw {answer}' for answer, n in answers.items())
    return Observation(
        set(answers) == {_describe(members)},
        f'it has {_describe(members)}; of the workers, {text}',
    )


def _describe(hosts: Sequence[str]) -> str:
    if len(hosts) > 3:
        return f'{len(hosts)} hosts'
    return '+'.join(hosts) or 'no host'
