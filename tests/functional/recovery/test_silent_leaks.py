"""A host that cannot reach placement leaves an allocation, and no error."""

from nova import exception
from nova.virt import fake

from tests.functional import faults
from tests.functional.base import race
from tests.functional.recovery import base


class SilentLeaks(base.Recovering):
    def leak(self, act, action, handler):
        """Placement is down whenever the host tries to free the server."""

        def free(real, *args, **kwargs):
            self.wire.on(faults.anything, faults.down)
            try:
                return real(*args, **kwargs)
            finally:
                self.wire.heal()
                tried.append(None)

        tried = []
        client = type(self.computes['host0'].manager.reportclient)
        self.wrap(client, 'delete_allocation_for_instance', free)
        server = act()
        self.until_event(server, action, handler)
        self.until(lambda: tried)
        self.assertEqual([server['id']], list(self.holdings()))

    def assert_it_is_freed(self):
        self.wait(300)
        with self.unless('the allocation stays'):
            self.assertEqual({}, self.holdings())

    @race
    def test_an_offload(self):
        server = self.boot()

        def shelve():
            self.api.post_server_action(server['id'], {'shelve': None})
            return server

        self.leak(shelve, 'shelve', 'compute_shelve_instance')
        self.assert_it_is_freed()

    @race
    def test_a_build_that_fails_on_its_host(self):
        def fail(real, *args, **kwargs):
            raise exception.BuildAbortException('its image is bad')

        self.wrap(fake.FakeDriver, 'spawn', fail)
        self.leak(
            self.start_boot, 'create', 'compute__do_build_and_run_instance'
        )
        self.assert_it_is_freed()
