"""The rules for what a server and its migrations may hold. Reads nothing."""

from __future__ import annotations

from collections.abc import Collection

from nova_saferaces.cloud import servers
from nova_saferaces.cloud.allocations import Allocations
from nova_saferaces.cloud.allocations import Amounts
from nova_saferaces.cloud.allocations import Change
from nova_saferaces.cloud.servers import Server
from nova_saferaces.db import claim_journal

#: A migration in any other status may hold its source. That includes
#: `reverted`, which is over but is set before the source is handed back.
STATUSES_THAT_HOLD_NOTHING = servers.SUCCEEDED


def with_claim(held: Amounts, claim: Amounts) -> Amounts:
    """Add `claim`. As in Nova, a provider already held is not doubled."""
    return {**claim, **held}


def addition(consumer: str, before: Allocations, claim: Amounts) -> Change:
    return Change(consumer, before, with_claim(before.amounts, claim))


def includes(
    held: Amounts, claim: Amounts, kept: Collection[str] = ()
) -> bool:
    """Whether `claim` was added to what a server held on providers `kept`."""
    return bool(claim) and all(
        held.get(provider) == amounts
        or (provider in kept and provider in held)
        for provider, amounts in claim.items()
    )


def kept_on_reschedule(held: Amounts, has_no_host: bool) -> Amounts:
    """What stays when a conductor claims an alternate host.

    Unlike the scheduler, it keeps nothing of a server that has no host: that
    is the claim of the host that failed, which could not give it back.
    """
    return {} if has_no_host else held


def holds_alternate(held: Amounts, claim: Amounts, has_no_host: bool) -> bool:
    """Whether the claim was made as `kept_on_reschedule` says."""
    return held == claim if has_no_host else includes(held, claim)


def only(held: Amounts, providers: Collection[str]) -> Amounts:
    return {p: amounts for p, amounts in held.items() if p in providers}


def after_failed_move(
    held: Amounts, kept: Collection[str], own_tree: Collection[str]
) -> Amounts:
    """What it had before the move, and any provider of its own node.

    A port that was attached since then holds one of the latter.
    """
    return only(held, {*kept, *own_tree})


def is_as_requested(server: Server, facts: claim_journal.Facts) -> bool:
    """Whether it has the host and newest migration that the request saw."""
    return (server.epoch, server.host) == (facts.epoch, facts.source)


def may_free_destination(
    server: Server, facts: claim_journal.Facts, must_be_idle: bool
) -> bool:
    """Whether the move that `facts` describe has provably come to nothing."""
    return (
        server.reachable
        and is_as_requested(server, facts)
        and not (must_be_idle and (server.task_state or server.is_moving))
    )


def may_hand_back_source(server: Server, facts: claim_journal.Facts) -> bool:
    """Unlike `may_free_destination`, for a migration known to have failed."""
    return (
        server.reachable
        and is_as_requested(server, facts)
        and not server.task_state
    )


def is_dead_build(server: Server, entry: claim_journal.Entry) -> bool:
    """Whether no host can ever use the claim of this build."""
    if not server.tracked:
        return entry.facts.tracked  # Only deletion takes its mapping away.
    if not server.reachable:
        return False
    # ERROR alone is no proof: an operator may set it during a build.
    was_failed_by_conductor = (
        entry.state == claim_journal.ABANDONED
        and server.vm_state == 'error'
        and not (server.host or server.task_state or server.migration)
    )
    return server.is_buried or server.deleted or was_failed_by_conductor
