"""Mends findings one at a time: read again, journal, write."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
import contextlib
import dataclasses
import functools
import json
from typing import NamedTuple, Tuple

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import providers
from nova_saferaces.coordination import aggregate_sync
from nova_saferaces.db.leases import Lease
from nova_saferaces.recovery import operations
from nova_saferaces.tools.audit import aggregates
from nova_saferaces.tools.audit import full_audit
from nova_saferaces.tools.audit import repair_journal
from nova_saferaces.tools.audit import stuck
from nova_saferaces.tools.audit import verdicts
from nova_saferaces.tools.audit.cloud import Cloud
from nova_saferaces.tools.audit.findings import Finding
from nova_saferaces.tools.audit.usage import Usage

# What became of a finding in a repair, or of an entry in an undo.
DONE = 'done'
#: In a dry run.
PLANNED = 'planned'
#: It is right already.
NOT_NEEDED = 'not-needed'
#: It takes a person; the detail is the remedy.
MANUAL = 'manual'
#: Something else got there first.
CHANGED = 'changed'
REFUSED = 'refused'
#: A service failed, perhaps after making the write.
FAILED = 'failed'
NOT_TRIED = 'not-tried'

#: One of those, and its detail.
Result = Tuple[str, str]


class Outcome(NamedTuple):
    kind: str
    subject: str
    outcome: str
    detail: str

    @property
    def is_well(self) -> bool:
        return self.outcome in (DONE, NOT_NEEDED)


def run_steps(
    steps: Iterable[tuple[str, str, Callable[[], Result]]],
) -> list[Outcome]:
    """Run each (kind, subject, step), until a service or the journal fails."""
    outcomes: list[Outcome] = []
    for kind, subject, step in steps:
        try:
            if outcomes and outcomes[-1].outcome in (FAILED, NOT_TRIED):
                result = NOT_TRIED, 'An earlier step failed'
            else:
                result = step()
        except errors.WriteRefused as error:
            result = REFUSED, _reason(str(error))
        except repair_journal.NOT_WRITTEN:
            result = CHANGED, 'It changed meanwhile, and was left alone'
        except Exception as error:
            # Whatever it is, the steps before it must still be reported.
            result = FAILED, error_messages.describe(error)
        outcomes.append(Outcome(kind, subject, *result))
    return outcomes


def _reason(text: str) -> str:
    try:
        detail = json.loads(text)['errors'][0]['detail']
    except (ValueError, LookupError, TypeError):
        return text
    return ' '.join(detail.split('\n\n', 1)[-1].split())


@dataclasses.dataclass
class Repair:
    cloud: Cloud
    #: Without a journal it is a dry run. `run` closes it.
    log: repair_journal.Writer | None
    consumers: Collection[str] = ()
    give_up: Collection[str] = ()

    def __post_init__(self) -> None:
        self._stuck = stuck.Stuck(self.cloud)

    def run(self, found: Sequence[Finding]) -> list[Outcome]:
        with self.log or contextlib.nullcontext():
            return run_steps(
                (each.kind, each.subject, functools.partial(self._mend, each))
                for each in self.cloud.pace.walk('Repairing', found)
            )

    def is_named(self, finding: Finding) -> bool:
        if not isinstance(finding.basis, verdicts.Case):
            return False
        record = finding.basis.record
        exists = record.live or record.has_build_request
        return finding.subject in (self.give_up if exists else self.consumers)

    def _mend(self, finding: Finding) -> Result:
        if finding.kind == 'usage-without-consumer' and self.log:
            if not Usage(self.cloud).unlisted(finding.basis):
                return NOT_NEEDED, 'It is accounted for now'
        if not finding.repairable and not self.is_named(finding):
            return MANUAL, finding.remedy
        if isinstance(finding.basis, aggregates.Membership):
            return self._mend_membership(finding)
        if not self.log:
            return self._mend_case(finding, None)
        with self.cloud.lease(requests.lease_name(finding.subject)) as lease:
            return self._mend_case(finding, lease)

    def _mend_case(self, finding: Finding, lease: Lease | None) -> Result:
        cloud, is_named = self.cloud, self.is_named(finding)
        case = finding.basis
        if self.log:
            case = self._read_again(case)
            if not full_audit.is_old(cloud, case):
                raise errors.ConcurrentChange()
        now = full_audit.judge(cloud, case, is_named)
        done = []
        if now and now.kind in operations.FINDING_KINDS and is_named:
            has_stayed = self._stuck.give_up(now, self.log)
            if not self.log:
                plan = 'End the operation, then mend what the server holds'
                return PLANNED, plan
            done.append('Ended the operation')
            record = cloud.records.read_one(finding.subject)
            case = self._read_again(case._replace(record=record))
            now = full_audit.judge(cloud, case, has_stayed)
            now = now and self._stuck.with_next_step(now)
        if not now:
            return (DONE, done[0]) if done else (NOT_NEEDED, 'It is right now')
        detail = '. '.join([*done, now.remedy])
        if not now.repairable:
            return MANUAL, detail
        if not self.log:
            return PLANNED, detail
        self._write_allocations(now, lease, self.log)
        after = cloud.records.read_one(now.subject)
        if after.situation != case.record.situation:
            # Generations do not guard a consumer that was made anew.
            return CHANGED, 'It moved during the write; audit again'
        return DONE, detail

    def _read_again(self, case: verdicts.Case) -> verdicts.Case:
        fresh = full_audit.read_again(self.cloud, [case])
        if not fresh:
            raise errors.ConcurrentChange()
        return fresh[0]

    def _write_allocations(
        self, finding: Finding, lease: Lease | None, log: repair_journal.Writer
    ) -> None:
        cloud, case = self.cloud, finding.basis
        changes = [
            allocations.Change(consumer, case.consumers[consumer], after)
            for consumer, after in case.mended.items()
        ]
        owners = [each.before.owner for each in changes if each.before.owner]
        server = case.record.server
        owner = owners[0] if owners else (server.project_id, server.user_id)
        consumers = {
            each.consumer: {
                'before': each.before.amounts,
                'after': each.after,
                'type': each.before.consumer_type,
            }
            for each in changes
        }

        def check() -> None:
            if cloud.records.read_one(finding.subject) != case.record:
                raise errors.ConcurrentChange()
            if lease:
                lease.check()

        about = {'situation': case.record.situation, 'owner': owner}
        with log.before(finding, 'allocations', **about, consumers=consumers):
            check()
            allocations.write(cloud.context, changes, owner, check)

    def _mend_membership(self, finding: Finding) -> Result:
        if not self.log:
            return PLANNED, finding.remedy
        cloud, membership = self.cloud, finding.basis
        aggregate, node = membership.aggregate, membership.node
        was_in = not membership.in_nova
        ids = {
            'aggregate': aggregate,
            'provider': node.uuid,
            'host': node.host,
        }
        with cloud.lease(aggregate_sync.LEASE):
            state = aggregates.read_again(cloud, membership)
            if not state:
                raise errors.ConcurrentChange()
            now, generation = state
            with self.log.before(finding, 'membership', **ids, before=was_in):
                providers.set_aggregates(
                    cloud.context, node.uuid, now ^ {aggregate}, generation
                )
            if aggregates.is_member(aggregate, node.host) != was_in:
                return DONE, finding.remedy
            # A stock API takes no lease, and has just changed it.
            aggregate_sync.copy_membership(
                cloud.context, aggregate, node.host, [node.name]
            )
            raise errors.ConcurrentChange()
