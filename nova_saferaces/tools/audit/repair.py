"""Mends findings one at a time: read again, journal, write."""

from __future__ import annotations

from collections.abc import Collection, Sequence
import functools

from nova_saferaces import errors
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import providers
from nova_saferaces.coordination import aggregate_sync
from nova_saferaces.db.leases import Lease
from nova_saferaces.tools.audit import aggregates
from nova_saferaces.tools.audit import cases
from nova_saferaces.tools.audit import findings
from nova_saferaces.tools.audit import outcomes
from nova_saferaces.tools.audit import repair_journal
from nova_saferaces.tools.audit import stuck
from nova_saferaces.tools.audit import verdicts
from nova_saferaces.tools.audit.cloud import Cloud
from nova_saferaces.tools.audit.findings import Finding

_STUCK = (findings.STUCK_SCHEDULING, findings.STUCK_OPERATION)
_GIVING_UP = 'End the operation, then mend what the server holds'


class Repair:
    def __init__(
        self,
        cloud: Cloud,
        log: repair_journal.Writer | None,
        consumers: Collection[str] = (),
        give_up: Collection[str] = (),
    ) -> None:
        """Without a journal it is a dry run."""
        self._cloud = cloud
        self._log = log
        self._consumers = consumers
        self._give_up = give_up

    def run(self, found: Sequence[Finding]) -> outcomes.Tally:
        tally = outcomes.Tally()
        for finding in self._cloud.pace.walk('Repairing', found):
            step = functools.partial(self._mend, finding)
            tally.run(finding.kind, finding.subject, step)
        return tally

    def is_named(self, finding: Finding) -> bool:
        if not isinstance(finding.basis, verdicts.Case):
            return False
        record = finding.basis.record
        exists = record.live or record.has_build_request
        return finding.subject in (
            self._give_up if exists else self._consumers
        )

    def _mend(self, finding: Finding) -> tuple[str, str]:
        if finding.kind == findings.NO_CONSUMER and self._log:
            if not self._cloud.usage.unlisted(finding.basis):
                return outcomes.NOT_NEEDED, 'It is accounted for now'
        if not finding.repairable and not self.is_named(finding):
            return outcomes.MANUAL, finding.remedy
        if isinstance(finding.basis, aggregates.Membership):
            return self._mend_membership(finding)
        if not self._log:
            return self._mend_case(finding, None)
        with self._cloud.lease(requests.lease_name(finding.subject)) as lease:
            return self._mend_case(finding, lease)

    def _mend_case(
        self, finding: Finding, lease: Lease | None
    ) -> tuple[str, str]:
        cloud, is_named = self._cloud, self.is_named(finding)
        case = finding.basis
        if self._log:
            case = self._read_again(case)
            if not cases.is_old(cloud, case):
                raise errors.ConcurrentChange()
        now = verdicts.Judge(
            case, cloud.topology, cloud.size_of, is_named
        ).verdict()
        done = []
        if now and now.kind in _STUCK and is_named:
            if not self._log:
                return outcomes.PLANNED, _GIVING_UP
            stuck.give_up(cloud, now, self._log)
            done.append('Ended the operation')
            record = cloud.records.read_one(finding.subject)
            case = self._read_again(case._replace(record=record))
            # That it is over says nothing of where its guest is.
            now = verdicts.Judge(case, cloud.topology, cloud.size_of).verdict()
        if not now:
            if done:
                return outcomes.DONE, done[0]
            return outcomes.NOT_NEEDED, 'It is right now'
        detail = '. '.join([*done, now.remedy])
        if not now.repairable:
            return outcomes.MANUAL, detail
        if not self._log:
            return outcomes.PLANNED, detail
        self._write_allocations(now, lease, self._log)
        if cloud.records.read_one(now.subject).situation != (
            case.record.situation
        ):
            # Generations do not guard a consumer that was made anew.
            return outcomes.CHANGED, 'It moved during the write; audit again'
        return outcomes.DONE, detail

    def _read_again(self, case: verdicts.Case) -> verdicts.Case:
        fresh = cases.read_again(self._cloud, [case])
        if not fresh:
            raise errors.ConcurrentChange()
        return fresh[0]

    def _write_allocations(
        self, finding: Finding, lease: Lease | None, log: repair_journal.Writer
    ) -> None:
        cloud, case = self._cloud, finding.basis
        before = {c: case.consumers[c] for c in case.mended}
        owners = [each.owner for each in before.values() if each.owner]
        server = case.record.server
        owner = owners[0] if owners else (server.project_id, server.user_id)
        entry = {
            'kind': finding.kind,
            'subject': finding.subject,
            'change': 'allocations',
            'situation': case.record.situation,
            'owner': list(owner),
            'consumers': {
                consumer: {
                    'before': before[consumer].amounts,
                    'after': after,
                    'type': before[consumer].consumer_type,
                }
                for consumer, after in case.mended.items()
            },
        }

        def check() -> None:
            if cloud.records.read_one(finding.subject) != case.record:
                raise errors.ConcurrentChange()
            if lease:
                lease.check()

        with log.before(entry, outcomes.NOT_WRITTEN):
            check()
            allocations.write(
                cloud.context,
                [
                    allocations.Change(consumer, before[consumer], after)
                    for consumer, after in case.mended.items()
                ],
                owner,
                check,
            )

    def _mend_membership(self, finding: Finding) -> tuple[str, str]:
        if not self._log:
            return outcomes.PLANNED, finding.remedy
        cloud, membership = self._cloud, finding.basis
        aggregate, node = membership.aggregate, membership.node
        entry = {
            'kind': finding.kind,
            'subject': finding.subject,
            'change': 'membership',
            'aggregate': aggregate,
            'provider': node.uuid,
            'host': node.host,
            'before': not membership.in_nova,
        }
        with cloud.lease(aggregate_sync.LEASE):
            state = aggregates.read_again(cloud, membership)
            if not state:
                raise errors.ConcurrentChange()
            now, generation = state
            with self._log.before(entry, outcomes.NOT_WRITTEN):
                providers.set_aggregates(
                    cloud.context, node.uuid, now ^ {aggregate}, generation
                )
            if (
                aggregates.is_member(aggregate, node.host)
                == membership.in_nova
            ):
                return outcomes.DONE, finding.remedy
            # A stock API takes no lease, and has just changed it.
            aggregate_sync.copy_membership(
                cloud.context, aggregate, node.host, [node.name]
            )
            raise errors.ConcurrentChange()
