"""The audit's rules are tested through its verdicts."""

import dataclasses
import unittest

from nova_saferaces.claims import rules
from nova_saferaces.cloud.cells import CELL0
from nova_saferaces.cloud.servers import Migration
from nova_saferaces.cloud.servers import Server
from nova_saferaces.db import claim_journal
from nova_saferaces.db.claim_journal import ABANDONED
from nova_saferaces.db.claim_journal import PENDING

ONE, TWO = {'VCPU': 1}, {'VCPU': 2}
FACTS = claim_journal.Facts('', '', True, True, source='a', epoch='m')


def server(**fields):
    return Server('s', **{'tracked': True, 'cell_uuid': 'cell', **fields})


def migration(status, uuid='m', kind='migration', **fields):
    return Migration(uuid, kind, status, 'a', 'b', 'b', **fields)


class RulesTest(unittest.TestCase):
    def check(self, rule, table):
        """Each line of `table` has the expected answer, then the arguments."""
        for expected, *arguments in table:
            self.assertEqual(expected, rule(*arguments), arguments)

    def test_what_a_claim_adds(self):
        self.check(
            rules.with_claim,
            [
                ({'a': ONE}, {}, {'a': ONE}),
                ({'a': ONE, 'b': TWO}, {'a': ONE}, {'b': TWO}),
                ({'a': ONE}, {'a': ONE}, {'a': TWO}),
            ],
        )

    def test_when_a_claim_is_held(self):
        self.check(
            rules.includes,
            [
                (True, {'a': ONE, 'b': ONE}, {'b': ONE}),
                (False, {'a': ONE}, {'a': ONE, 'b': ONE}),
                (False, {'a': ONE}, {'a': TWO}),
                (True, {'a': ONE}, {'a': TWO}, ['a']),
                (False, {}, {'a': TWO}, ['a']),
                (False, {'a': ONE}, {}),
            ],
        )

    def test_what_a_failed_move_keeps(self):
        held = {'a': ONE, 'a-nic': ONE, 'b': TWO}
        self.check(
            rules.after_failed_move,
            [
                ({}, held, [], []),
                ({'a': ONE}, held, ['a', 'gone'], []),
                ({'a': ONE, 'a-nic': ONE}, held, ['a'], ['a', 'a-nic']),
            ],
        )

    def test_when_a_move_is_dead(self):
        failed = server(host='a', migrations=(migration('error'),))
        later = (*failed.migrations, migration('accepted', 'n'))
        spawned = migration('accepted', kind='evacuation', has_spawned=True)
        # The destination if idle, the destination at once, and the source.
        for expected, change in (
            ((True, True, True), {}),
            ((False, True, False), {'task_state': 'resize_prep'}),
            ((False, True, True), {'migrations': (spawned,)}),
            ((False, False, False), {'migrations': later}),
            ((False, False, False), {'host': 'b'}),
            ((False, False, False), {'reachable': False}),
        ):
            now = dataclasses.replace(failed, **change)
            found = (
                rules.may_free_destination(now, FACTS, must_be_idle=True),
                rules.may_free_destination(now, FACTS, must_be_idle=False),
                rules.may_hand_back_source(now, FACTS),
            )
            self.assertEqual(expected, found, change)

    def test_when_a_build_is_dead(self):
        def is_dead(now, state=PENDING, was_tracked=True):
            facts = claim_journal.Facts('', '', False, was_tracked)
            entry = claim_journal.Entry('w', 's', state, facts)
            return rules.is_dead_build(now, entry)

        self.check(
            is_dead,
            [
                (False, server(vm_state='building'), ABANDONED),
                (True, server(cell_uuid=CELL0)),
                (True, server(deleted=True)),
                (False, server(deleted=True, reachable=False)),
                (True, server(tracked=False)),
                (False, server(tracked=False), PENDING, False),
                (False, server(vm_state='error')),
                (True, server(vm_state='error'), ABANDONED),
                (False, server(vm_state='error', host='a'), ABANDONED),
                (False, server(vm_state='error', task_state='x'), ABANDONED),
            ],
        )

    def test_which_statuses_are_over_and_which_may_hold(self):
        def sort(status):
            may_hold = status not in rules.STATUSES_THAT_HOLD_NOTHING
            return not migration(status).is_open, may_hold

        self.check(
            sort,
            [
                ((False, True), 'migrating'),
                ((False, True), 'finished'),
                ((True, True), 'error'),
                ((True, True), 'reverted'),
                ((True, False), 'confirmed'),
                ((True, False), 'done'),
            ],
        )
