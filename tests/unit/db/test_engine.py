"""A burst waits for the pool's open connections, but never for long."""

import contextlib
import os
import sqlite3

import fixtures
import sqlalchemy as sa
import testtools

from nova_saferaces.db import engine


class Slots(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.opened = 0
        self.pool = sa.pool.QueuePool(self.open, pool_size=2, max_overflow=50)

    def open(self):
        self.opened += 1
        return sqlite3.connect(':memory:')

    def wait_for(self, seconds):
        self.useFixture(
            fixtures.MockPatchObject(engine, '_SLOT_WAIT', seconds)
        )

    @contextlib.contextmanager
    def connection(self):
        with engine._slot(self.pool), contextlib.closing(self.pool.connect()):
            yield

    def test_one_too_many_waits_for_a_connection_that_is_open(self):
        self.wait_for(60)
        with contextlib.ExitStack() as earlier, self.connection():
            earlier.enter_context(self.connection())
            slots = engine._slots[self.pool].free
            acquire = slots.acquire

            def end_one_meanwhile(timeout):
                self.assertFalse(acquire(blocking=False))
                earlier.close()
                return acquire(timeout=timeout)

            slots.acquire = end_one_meanwhile
            with self.connection():
                self.assertEqual(2, self.opened)

    def test_slow_transactions_do_not_shut_others_out(self):
        self.wait_for(0.01)
        with self.connection(), self.connection(), self.connection():
            self.assertEqual(3, self.pool.checkedout())

    def test_only_one_waits_in_vain_until_a_slot_is_given_up(self):
        self.wait_for(0.01)
        waits = []
        with contextlib.ExitStack() as stuck, self.connection():
            stuck.enter_context(self.connection())
            slots = engine._slots[self.pool].free
            acquire = slots.acquire
            slots.acquire = lambda timeout: (
                waits.append(timeout) or acquire(timeout=timeout)
            )
            for _ in range(2):
                stuck.enter_context(self.connection())
            stuck.close()
            stuck.enter_context(self.connection())
        self.assertEqual([0.01, 0, 0.01], waits)

    def test_neither_an_error_nor_an_overflow_changes_the_slots(self):
        self.wait_for(0.01)
        with testtools.ExpectedException(KeyError):
            with self.connection(), self.connection(), self.connection():
                raise KeyError
        slots = engine._slots[self.pool].free
        taken = [slots.acquire(blocking=False) for _ in range(3)]
        self.assertEqual([True, True, False], taken)

    def test_a_forked_worker_starts_with_every_slot_free(self):
        with self.connection(), self.connection():
            child = os.getpid() + 1
            with fixtures.MockPatchObject(os, 'getpid', lambda: child):
                with engine._slot(self.pool):
                    slots = engine._slots[self.pool].free
                    self.assertTrue(slots.acquire(blocking=False))
