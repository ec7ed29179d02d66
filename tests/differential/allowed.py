"""The only ways in which protected Nova may differ from stock Nova.

Each is a promise of docs/guarantees.md, quoted, with a test of whether a
difference is that promise being kept.
"""

import dataclasses

from tests.differential import history
from tests.differential import rules


def leaves_phantoms_on_stock(call):
    """Promise: "a failed one leaves no phantom instance".

    Stock goes on counting the servers of a failed multi-create until their
    hosts next report. So on stock alone, they report at once.
    """
    return call.operation == 'multi_create'


def _every_node_follows_its_host(call, stock, ours):
    """Stock looks for a provider with the host's name, and Ironic has none."""
    is_added = call.operation == 'add_to_aggregate'
    if not (is_added or call.operation == 'remove_from_aggregate'):
        return False
    host = call.arguments['host']
    before = stock.state.provider_aggregates
    nodes = {n for n in before[call.target] if history.host_of(n) != host}
    if is_added:
        nodes |= {f'{host}-node0', f'{host}-node1'}
    expected = dataclasses.replace(
        stock.state, provider_aggregates={**before, call.target: sorted(nodes)}
    )
    return stock.statuses == [200] and ours == ([200], expected)


def _every_gpu_is_used(call, stock, ours):
    """Stock tries only a host's first GPU for all servers of a request."""

    def statuses(outcome):
        return {
            server.status
            for name, server in outcome.state.servers.items()
            if name.startswith(f'{call.target}-')
        }

    return (
        call.operation == 'multi_create'
        and call.arguments['flavor'] == 'vgpu'
        and statuses(ours) == {'active'}
        and not rules.broken(ours.state) - rules.broken(stock.state)
        and statuses(stock) == {'error'}
    )


def _a_move_holds_both_ends(call, overlap, ours, on_stock):
    """Room and quota that are free before it and after it are taken."""
    moves = ('live_migrate', 'migrate', 'resize', 'revert', 'confirm')
    return call in on_stock and any(
        other.operation in moves
        for other in overlap.calls
        if other is not call
    )


def _an_accepted_request_failed_later(call, overlap, ours, on_stock):
    """Nobody could know that it would give its quota back."""
    return ours[call] == 'HTTP 403' and any(
        not why.startswith('HTTP')
        for other, why in ours.items()
        if other is not call
    )


#: For one call at a time: (promise, test(call, stock's outcome, ours)).
DIFFERENCES = (
    (
        'Nova and placement agree on membership, for every node of a host.',
        _every_node_follows_its_host,
    ),
    ("A multi-create can use all of a host's GPUs.", _every_gpu_is_used),
)

#: For a call that is refused in an overlap, and in no serial order:
#: (promise, test(call, overlap, our refusals in it, and stock's)).
REFUSALS = (
    (
        'Other moves hold what they hold in stock Nova.',
        _a_move_holds_both_ends,
    ),
    (
        'An accepted request counts against the quota until it fails.',
        _an_accepted_request_failed_later,
    ),
)
