import time

from oslo_config import cfg
from oslo_config import fixture as config_fixture
from oslo_db import exception as db_exc
import sqlalchemy as sa
import testtools

from nova_saferaces import conf
from nova_saferaces.db import outages


class OutagesTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.useFixture(config_fixture.Config())
        conf.register(cfg.CONF)
        self.patch(outages, '_failing', {})
        self.patch(outages, '_is_patient', True)
        self.attempts = 0

    def write(self, code, failures):
        def attempt():
            self.attempts += 1
            if self.attempts <= failures:
                raise sa.exc.OperationalError('', {}, Exception(code, 'no'))

        outages.ride_out(attempt, 'write')

    def test_a_write_waits_in_an_outage_that_is_half_a_minute_old(self):
        outages._failing['write'] = (time.monotonic() - 30, time.monotonic())
        self.write(1836, failures=4)
        self.assertEqual(5, self.attempts)

    def test_a_later_step_does_not_wait_again(self):
        outages._failing['write'] = (time.monotonic() - 61, time.monotonic())
        self.assertRaises(db_exc.DBConnectionError, self.write, 1290, 4)
        self.assertEqual(3, self.attempts)

    def test_an_attempt_that_waited_long_is_not_repeated(self):
        self.patch(outages, '_SHORT_WAIT', -1)
        with outages.not_waiting():
            self.assertRaises(db_exc.DBConnectionError, self.write, 1047, 1)
        self.assertEqual(1, self.attempts)

    def test_the_next_outage_is_waited_for_in_full(self):
        long_ago = time.monotonic() - 600
        outages._failing['write'] = (long_ago, long_ago + 100)
        self.write(1290, failures=4)
        self.assertEqual(5, self.attempts)

    def test_a_conflict_or_a_timeout_is_repeated_however_it_is_worded(self):
        for code in (1205, 1213):
            self.attempts = 0
            self.write(code, failures=1)
            self.assertEqual(2, self.attempts)

    def test_a_missing_right_is_not_waited_for(self):
        self.assertRaises(sa.exc.OperationalError, self.write, 1142, 1)
        self.assertEqual(1, self.attempts)
