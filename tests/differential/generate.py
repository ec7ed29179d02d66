"""Draws clouds, and calls that apply to the state that a cloud is in."""

from hypothesis import strategies as st

from tests.differential import history
from tests.differential.history import Call

POLICIES = (
    'anti-affinity',
    'affinity',
    'two-a-host',
    'soft-anti-affinity',
    'soft-affinity',
)
COUNTING = ('legacy', 'placement', 'unified')
QUOTAS = {
    'cores': (4, 3, 6),
    'instances': (2, 3, 4),
    'ram': (2048, 3072),
    'server_group_members': (2, 1, 3),
    'server_groups': (2,),
}

#: How often each operation is drawn, among those that apply. Those that need
#: a rare state weigh most.
WEIGHTS = {
    'boot': 10,
    'multi_create': 3,
    'delete': 2,
    'soft_delete': 7,
    'restore': 4,
    'resize': 7,
    'confirm': 8,
    'revert': 8,
    'migrate': 5,
    'live_migrate': 4,
    'evacuate': 3,
    'shelve': 3,
    'unshelve': 12,
    'rebuild': 2,
    'add_to_aggregate': 3,
    'remove_from_aggregate': 5,
    'set_metadata': 2,
    'sort_node': 4,
    'create_group': 1,
    'delete_group': 1,
    'set_quota': 1,
    'disable_host': 1,
    'enable_host': 3,
    'add_host': 1,
    'restart_host': 1,
    'run_periodic_tasks': 1,
}

#: A history dwells on one theme, so that its calls bear on one another.
THEMES = {
    'groups': 'boot soft_delete restore shelve unshelve live_migrate',
    'quota': 'boot resize soft_delete restore unshelve',
    'moves': 'resize confirm revert migrate live_migrate evacuate rebuild',
    'hosts': 'add_to_aggregate remove_from_aggregate set_metadata sort_node '
    'disable_host enable_host add_host restart_host',
}

_SCHEDULED = ('claim', 'search', 'scheduled', 'scheduler', 'compute')
#: The operations that are overlapped, and the steps where each can be held.
HOLDS = {
    'boot': ('api', 'api', 'conductor', *_SCHEDULED),
    'multi_create': ('api', 'conductor', *_SCHEDULED),
    'resize': (*_SCHEDULED, 'conductor', 'finish'),
    'migrate': (*_SCHEDULED, 'conductor', 'finish'),
    'live_migrate': (*_SCHEDULED, 'conductor', 'finish'),
    'evacuate': (*_SCHEDULED, 'conductor'),
    'unshelve': (*_SCHEDULED, 'conductor'),
    'rebuild': ('conductor', 'compute'),
    'revert': ('compute', 'finish'),
    'confirm': ('compute',),
    'delete': ('compute',),
    'soft_delete': ('compute',),
    'restore': ('compute',),
    'shelve': ('compute',),
    'add_to_aggregate': ('api',),
    'remove_from_aggregate': ('api',),
    'set_metadata': ('api',),
    'create_group': (None,),
    'set_quota': (None,),
    'disable_host': (None,),
}

_STATUS_NEEDED = {
    'restore': 'soft-delete',
    'confirm': 'resized',
    'revert': 'resized',
    'unshelve': 'shelved_offloaded',
    **dict.fromkeys(
        'soft_delete resize migrate live_migrate evacuate shelve '
        'rebuild'.split(),
        'active',
    ),
}


@st.composite
def layouts(draw, hardware, theme):
    def pick(*values):
        return draw(st.sampled_from(values))

    options = ['same-host-resize', 'packing', 'two-io-ops']
    if hardware == 'devices':
        options.append('pci-in-placement')
    options = [name for name in options if pick(False, False, False, True)]
    if theme == 'groups' or pick(False, False, True):
        options.append('soft-delete')
    limited = pick(None, None, None, *QUOTAS)
    return history.Layout(
        hardware=hardware,
        hosts=pick(2, 2, 3, 1),
        cells=pick(1, 1, 2),
        counting=pick(*COUNTING),
        quota={limited: pick(*QUOTAS[limited])} if limited else {},
        policy=pick(
            *POLICIES[:2] * (4 if theme == 'groups' else 0), *POLICIES
        ),
        options=tuple(options),
    )


class Steps:
    """Of two choices the first is the simpler, which guides shrinking."""

    def __init__(self, data, layout, theme, current_state):
        self._data = data
        self._layout = layout
        self._theme = theme
        self._current_state = current_state
        self._names = iter('abcdefghijklmnopqrstuvwxyz')

    def __iter__(self):
        yield self._first_servers()
        for _ in range(self._pick([2, 3, 4, 5, 6, 8])):
            yield self._call(self._operation(WEIGHTS))
        for _ in range(self._pick([0, 1, 2, 2, 2, 3])):
            overlap = self._overlap()
            if self._theme == 'quota' or self._sometimes(tight=True):
                yield from self._with_tight_quota(overlap)
            else:
                yield overlap

    def _first_servers(self):
        if self._theme != 'quota':
            return self._call(self._pick(['boot', 'boot', 'multi_create']))
        # Two that can grow.
        flavors = history.HARDWARE[self._layout.hardware]
        flavor = min(flavors, key=_cores)
        name = next(self._names)
        return Call('multi_create', name, flavor=flavor, min_count=2)

    def _pick(self, values):
        return self._data.draw(st.sampled_from(list(values)))

    def _sometimes(self, **arguments):
        return arguments if self._pick([False, False, False, True]) else {}

    def _with_tight_quota(self, overlap):
        """There is room for any one of the calls, in a quota that they use."""
        state = self._current_state()
        cores = max(self._more_cores(call) for call in overlap.calls)
        room = {'cores': cores, 'ram': 512 * cores}
        if any(call.target not in state.servers for call in overlap.calls):
            room['instances'] = 1
        if all('group' in call.arguments for call in overlap.calls[:2]):
            room = self._pick([{'server_group_members': 1}, room])
        name = self._pick(room)
        used, limit = state.quota[name]
        yield Call('set_quota', **{name: used + room[name]})
        yield overlap
        yield Call('set_quota', **{name: limit})

    def _more_cores(self, call):
        server = self._current_state().servers.get(call.target)
        flavor = call.arguments.get('flavor', server and server.flavor)
        had = _cores(server.flavor) if call.operation == 'resize' else 0
        return max(1, _cores(flavor) - had) if flavor else 1

    def _overlap(self):
        calls = []
        for _ in range(self._pick([2, 2, 2, 3])):
            calls.append(self._rival(calls))
            calls[-1].held = self._pick(HOLDS[calls[-1].operation])
        if self._pick([False, False, True]):
            calls[-1].held = None
        return history.Overlap(*calls, last_first=self._pick([False, True]))

    def _rival(self, earlier):
        """Races are mostly among like calls, or with the server's deletion."""
        busy = [call.target for call in earlier]
        if earlier:
            last = earlier[-1]
            favourite = 'delete' if self._theme == 'moves' else 'like'
            relation = self._pick(['like', 'any', 'delete', *[favourite] * 3])
            if relation == 'like' and self._targets(last.operation, busy):
                call = self._call(last.operation, busy)
                if 'flavor' in call.arguments and self._pick([True, False]):
                    call.arguments = dict(last.arguments)
                return call
            if relation == 'delete' and last.operation in (
                'boot',
                *_STATUS_NEEDED,
            ):
                return Call('delete', last.target)
        return self._call(self._operation(HOLDS, busy), busy)

    def _operation(self, among, busy=()):
        themed = THEMES[self._theme].split()
        return self._pick(
            operation
            for operation in among
            if self._targets(operation, busy)
            for _ in range(
                WEIGHTS[operation] * (6 if operation in themed else 1)
            )
        )

    def _targets(self, operation, busy=()):
        """What the operation applies to now. [None] if it needs nothing."""
        state, layout = self._current_state(), self._layout
        is_ironic = layout.hardware == 'ironic'
        servers = {k: v for k, v in state.servers.items() if k not in busy}
        if operation == 'soft_delete' and 'soft-delete' not in layout.options:
            return []
        if operation in ('resize', 'migrate', 'live_migrate') and is_ironic:
            return []
        if operation == 'sort_node' and not is_ironic:
            return []
        if operation in _STATUS_NEEDED:
            needed = _STATUS_NEEDED[operation]
            return [k for k, v in servers.items() if v.status == needed]
        if operation == 'delete':
            return list(servers)
        if operation == 'delete_group':
            return list(state.groups)
        if operation == 'enable_host':
            return [k for k, v in state.hosts.items() if v == 'disabled']
        if operation in ('disable_host', 'restart_host'):
            down = [k for k, v in state.hosts.items() if v == 'down']
            return down + list(state.hosts)
        if operation == 'add_host':
            return [f'host{len(state.hosts)}']
        used = [k for k, nodes in state.provider_aggregates.items() if nodes]
        if operation in ('remove_from_aggregate', 'set_metadata'):
            return used
        if operation in ('add_to_aggregate', 'sort_node'):
            return list(state.aggregates)
        return [None]

    def _call(self, operation, busy=()):
        target = self._pick(self._targets(operation, busy))
        if operation in ('boot', 'multi_create', 'create_group'):
            target = next(self._names)
        return Call(operation, target, **self._arguments(operation, target))

    def _arguments(self, operation, target):
        state, pick = self._current_state(), self._pick
        flavors = [
            name
            for name in history.HARDWARE[self._layout.hardware]
            if name != 'fast' or state.aggregates['rack']
        ]
        if operation == 'boot':
            return self._server(state, flavors)
        if operation == 'multi_create':
            counts = pick(
                [{'min_count': 2}, {'max_count': 2}, {'max_count': 3}]
            )
            return {**self._server(state, flavors), **counts}
        if operation == 'resize':
            now = state.servers[target].flavor
            return {'flavor': pick(f for f in flavors if f != now)}
        if operation in ('migrate', 'live_migrate'):
            return self._sometimes(host=pick(state.hosts))
        if operation == 'evacuate':
            return {'down': state.servers[target].host}
        if operation == 'rebuild':
            return {'new_image': pick([False, True, True])}
        if operation == 'add_to_aggregate':
            return {'host': pick(state.hosts)}
        if operation == 'remove_from_aggregate':
            nodes = state.provider_aggregates[target]
            return {'host': history.host_of(pick([*nodes * 3, *state.hosts]))}
        if operation == 'set_metadata':
            return pick(
                [
                    {'fast': 'yes'},
                    {'fast': None},
                    {'availability_zone': 'east'},
                ]
            )
        if operation == 'sort_node':
            return {'node': f'{pick(state.hosts)}-node0'}
        if operation == 'create_group':
            return {'policy': pick(POLICIES)}
        if operation == 'set_quota':
            name = pick(QUOTAS)
            return {name: pick(QUOTAS[name])}
        return {}

    def _server(self, state, flavors):
        arguments = {'flavor': self._pick(flavors)}
        arguments.update(self._sometimes(volume=True))
        if state.groups and (
            self._theme == 'groups' or self._pick([False, True, True])
        ):
            arguments['group'] = self._pick(state.groups)
        zones = [
            z for name, z in state.zones.items() if state.aggregates[name]
        ]
        if zones and self._pick([False, True]):
            arguments['zone'] = self._pick(zones)
        return arguments


def _cores(flavor):
    return history.FLAVORS[flavor][0]
