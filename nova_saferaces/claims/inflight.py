"""Claims that their compute hosts have not yet reported."""

from __future__ import annotations

from collections.abc import Collection, Iterable, MutableMapping
import threading
import time

import cachetools
from nova import objects
from nova.context import RequestContext

from nova_saferaces.claims import rules
from nova_saferaces.cloud import servers
from nova_saferaces.db import claim_journal

# Seconds for which the claim of a server that Nova has no record of counts.
_UNTRACKED_LIFETIME = 30
# Covers a journal write that commits a moment after its timestamp.
_COMMIT_LAG = 2
_MOMENT = 0.1
# A moving server keeps these until its destination has made its own claim.
_AWAITING_DESTINATION = ('migrating', 'rebuilding', 'resize_prep')

_settling = threading.Lock()
_just_settled: MutableMapping[tuple[str, str], bool] = cachetools.TTLCache(
    100000, _COMMIT_LAG
)


class InFlight:
    """One request's view of the claims of all others.

    Make it before reading candidates, and `drop_finished` before reading
    hosts: a claim that lands in between is then counted twice for a moment,
    and never missed. Until then it has only `recent` and `accounted`.
    """

    def __init__(
        self,
        context: RequestContext,
        look_back: float = 0,
        cells: Collection[objects.CellMapping] | None = None,
    ) -> None:
        """`look_back` is the age of the candidates that it will serve.

        Only `cells` are asked, so that a hung cell holds up no request
        that stock Nova would keep away from it.
        """
        self._context = context
        self._cells = cells
        self._horizon = time.monotonic() - look_back - _COMMIT_LAG
        self._made_at = time.monotonic()
        #: Every entry that is open or newer than the horizon.
        self.recent = self._read()
        #: Entries that any later answer from placement accounts for.
        self.accounted = _not_pending(self.recent)
        # These are kept, so that later reads need not look back so far.
        self._kept = {e.id: e for e in self.recent if e.id in self.accounted}
        self._horizon += look_back

    def drop_finished(self, tidy: bool = True) -> list[claim_journal.Entry]:
        """Find the entries still in flight, and keep them in `entries`."""
        self.entries = retire_finished(
            self._context, self.recent, tidy, self._cells
        )
        self._claimed = [
            entry
            for entry in self.entries
            if entry.state == claim_journal.CLAIMED
        ]
        self._done_with = (
            _ids(self.recent) - _ids(self.entries) | self.accounted
        )
        return self.entries

    def is_quiet(self) -> bool:
        """Whether the journal was only just read, with nothing in flight."""
        return not self.entries and time.monotonic() - self._made_at < _MOMENT

    def refresh(self) -> list[claim_journal.Entry]:
        """Catch up with other requests, and return their new entries.

        A claim that has landed since the view was made stays in it, because
        the hosts that the request read do not show it.
        """
        known = _ids(self.entries)
        self.recent = self._read()
        # An entry older than the horizon leaves `recent` as it settles.
        if gone := known - _ids(self.recent) - _ids(self._claimed):
            self._claimed = self._claimed + [
                entry
                for entry in claim_journal.of_servers(
                    {uuid for _, uuid in gone}
                )
                if entry.id in gone and entry.state == claim_journal.SETTLED
            ]
        self.entries = self._claimed + [
            entry
            for entry in self.recent
            if entry.id not in self._done_with
            and entry.state != claim_journal.ABANDONED
        ]
        read = {entry.id: entry for entry in self.recent}
        self.recent = list({**self._kept, **read}.values())
        return [entry for entry in self.entries if entry.id not in known]

    def _read(self) -> list[claim_journal.Entry]:
        return claim_journal.open_or_newer_than(
            time.monotonic() - self._horizon
        )

    def is_exact(self, entries: Iterable[claim_journal.Entry]) -> bool:
        """Whether none of `entries` can have been counted twice."""
        entries = list(entries)
        if not _ids(entries) <= self._done_with:
            return False
        now = servers.look_up(
            self._context, {e.instance_uuid for e in entries}, self._cells
        )
        return all(
            _is_in_flight(entry, now[entry.instance_uuid])
            and now[entry.instance_uuid].host != entry.facts.host
            for entry in entries
        )


def retire_finished(
    context: RequestContext,
    entries: Iterable[claim_journal.Entry],
    tidy: bool = True,
    cells: Collection[objects.CellMapping] | None = None,
) -> list[claim_journal.Entry]:
    """Return the entries still in flight. With `tidy`, close the others."""
    entries = [
        entry
        for entry in entries
        if entry.state in (claim_journal.PENDING, claim_journal.CLAIMED)
    ]
    now = servers.look_up(context, {e.instance_uuid for e in entries}, cells)
    newest = {
        entry.instance_uuid: entry
        for entry in entries
        if entry.state == claim_journal.CLAIMED
    }
    flying, settled, buried = [], [], []
    for entry in entries:
        server = now[entry.instance_uuid]
        if entry.state == claim_journal.PENDING:
            # One that is over stays pending, for the sweep to look at.
            if _is_in_flight(entry, server):
                flying.append(entry)
        elif server.is_buried or (server.deleted and not server.cell_uuid):
            buried.append(entry)
        elif entry is newest[server.uuid] and _is_in_flight(entry, server):
            flying.append(entry)
        else:
            settled.append(entry)
    if tidy:
        _settle(settled)
        claim_journal.set_state(buried, claim_journal.ABANDONED)
    return flying


def _settle(entries: Collection[claim_journal.Entry]) -> None:
    # The requests of a burst all find the same entries, so only one writes.
    # Any that it misses are found again by a later request.
    if _settling.acquire(blocking=False):
        try:
            new = [e for e in entries if e.id not in _just_settled]
            claim_journal.set_state(new, claim_journal.SETTLED)
            _just_settled.update(dict.fromkeys(_ids(new), True))
        finally:
            _settling.release()


def _is_in_flight(entry: claim_journal.Entry, server: servers.Server) -> bool:
    facts = entry.facts
    if not server.tracked:
        return not facts.tracked and entry.age < _UNTRACKED_LIFETIME
    if server.deleted or server.is_buried:
        return False
    if not server.reachable:
        return True
    if not facts.is_move:
        # The host is set a moment before the node's usage is saved; the
        # next task state comes after.
        being_claimed = (
            server.vm_state == 'building' and server.task_state is None
        )
        return server.awaits_first_host or being_claimed
    if not rules.is_as_requested(server, facts):
        return False
    if facts.source is None:
        return server.task_state in ('unshelving', 'spawning')
    migration = server.migration
    if migration and not migration.is_open:
        return False
    has_devices = facts.demand.keys() & {'numa', 'pci'}
    if migration and migration.destination_node and has_devices:
        return False  # The destination has set its CPUs and devices aside.
    return server.task_state in _AWAITING_DESTINATION


def _not_pending(
    entries: Iterable[claim_journal.Entry],
) -> frozenset[tuple[str, str]]:
    return frozenset(e.id for e in entries if e.state != claim_journal.PENDING)


def _ids(entries: Iterable[claim_journal.Entry]) -> set[tuple[str, str]]:
    return {entry.id for entry in entries}
