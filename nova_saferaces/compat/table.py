"""The patch set: all that the plugin changes in Nova, or relies on.

A heading names one of Nova's modules, or a class in it. Each line below it
gives an action (see ACTIONS) and the names there to which it applies:

- `name(a, b)` must take these parameters. A last `...` allows more.
- `name -> ours` is installed at start-up; `ours` is in this package.
- `new|old` is whichever of the two this release has, and `name?` is missing
  from some releases.
- `name[key]` is an item of a dict, or an event of a SQLAlchemy class.

After changing a row, run tools/fingerprints.py and tools/generate_docs.py.
"""

from __future__ import annotations

from collections.abc import Iterator
import re
from typing import NamedTuple

ACTIONS = {
    'replace': 'Nova gets our object in place of its own.',
    'wrap': "Our function is called, and calls Nova's.",
    'listen': 'Our function is called on this event.',
    'override': "Our subclass has its own method, which mostly calls Nova's.",
    'bypass': "Our code does this work, and Nova's is not called.",
    'assume pure': 'Its answer is reused for hosts that are alike.',
    'use': 'We call or read it, although it is not a public interface.',
}


class Group(NamedTuple):
    services: str
    #: The option in [saferaces] without which Nova is left as it is.
    switch: str | None
    reason: str
    names: str
    #: Installed while nova.conf is parsed, to gain control of the start-up.
    is_hook: bool = False


GROUPS = (
    Group('api', None, 'Starts the API protected.', """
nova.api.openstack.compute.routes:APIRouterV21
  wrap __init__ -> startup.api_router
""", is_hook=True),
    Group('conductor', None, 'Starts the conductor protected.', """
nova.service
  replace SERVICE_MANAGERS[nova-conductor] -> startup.conductor_manager
""", is_hook=True),
    Group('scheduler', None, 'Starts the scheduler protected.', """
nova.service
  replace SERVICE_MANAGERS[nova-scheduler] -> startup.scheduler_manager
""", is_hook=True),
    Group('conductor scheduler', None, 'Says that it is protected.', """
nova.baserpc:BaseRPCAPI
  wrap ping(self, context, arg) -> coordination.service_registry.ping
"""),
    Group('api conductor', None, 'New cells.', """
nova.compute.api
  wrap load_cells() -> cloud.cell_list.load_api_cells
nova.context
  wrap load_cells() -> cloud.cell_list.load_context_cells
"""),
    Group('api', 'serialize_aggregates', 'Aggregates.', """
nova.compute.api
  replace AggregateAPI -> api.aggregates.AggregateAPI
sqlalchemy.orm
  listen Session[before_commit] -> db.commit_guard.check_lease
"""),
    Group('api', 'admit_quota', 'Quota.', """
nova.compute.api
  replace API -> api.quota.API
nova.api.openstack.wsgi:Resource
  wrap dispatch(self, method, request, action_args) -> api.quota.dispatch
nova.objects.quotas:Quotas
  wrap check_deltas(context, deltas, ...) -> api.quota.check_deltas
nova.limit.local
  wrap enforce_db_limit(context, entity_type, entity_scope, delta)
    -> api.quota.enforce_db_limit
nova.limit.placement
  wrap enforce_num_instances_and_resources|enforce_num_instances_and_flavor
    -> api.quota.enforce_servers
  wrap _get_usage(context, project_id, resource_names)
    -> api.usage.add_to_limits
nova.quota
  wrap _instances_cores_ram_count_legacy(context, project_id, user_id)
    -> api.usage.add_to_cells
  wrap _instances_cores_ram_count_api_db_placement(context, project_id,
    user_id) -> api.usage.add_to_placement
"""),
    Group('scheduler', None, 'Host manager.', """
nova.scheduler.manager
  replace host_manager
"""),
    Group('scheduler', 'idempotent_claims', 'Resend topic.', """
nova.service:Service
  wrap stop(self) -> scheduler.manager.stop_service
"""),
)  # fmt: skip


class Row(NamedTuple):
    group: Group
    action: str
    #: As `module:Class.attribute`.
    name: str
    parameters: list[str] | None
    ours: str | None
    is_optional: bool


_LINE = re.compile(rf'  ({"|".join(ACTIONS)}) (.*)')
_NAME = re.compile(r'([^\s(?]+)(\?)?(?:\((.*?)\))?(?: -> (\S+))?')


def _rows(group: Group) -> Iterator[Row]:
    for line in re.sub(r'\n {4}', ' ', group.names).strip().splitlines():
        if not (entry := _LINE.fullmatch(line)):
            prefix = line + ('.' if ':' in line else ':')
            continue
        for match in _NAME.finditer(entry[2]):
            name, optional, listed, ours = match.groups()
            parameters = (
                None if listed is None else re.findall(r'[\w.]+', listed)
            )
            ours = ours and f'nova_saferaces.{ours}'
            yield Row(
                group,
                entry[1],
                prefix + name,
                parameters,
                ours,
                bool(optional),
            )


ROWS = [row for group in GROUPS for row in _rows(group)]


def rows_of(service: str) -> list[Row]:
    return [row for row in ROWS if service in row.group.services.split()]
