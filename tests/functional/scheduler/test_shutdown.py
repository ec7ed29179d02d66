"""A scheduler that is told to stop takes no more, and finishes its work."""

import threading

from nova_saferaces.coordination import resend_topic
from tests.functional import base
from tests.functional import faults
from tests.functional import interleave


class Stopping(base.Cloud):
    HOSTS = 1

    def stop_during(self, request):
        """Stop the scheduler while the request waits for placement."""
        (service,) = self.schedulers
        servers = [service.rpcserver]
        if self.protected:
            servers.append(service.manager._topic._server)
        closed = list(map(self.once_closed, servers))
        gate = interleave.Gate()
        self.addCleanup(gate.open)
        self.wire.on(faults.is_search, gate.before)
        answer = interleave.start(request)
        gate.wait_until_reached()

        stopping = interleave.start(service.stop)

        for each in closed:
            self.assertTrue(each.wait(30), 'a topic is still consumed')
        if self.protected:
            self.assertEqual(set(), resend_topic.announced())
        self.assertFalse(stopping.done())
        gate.open()
        stopping.result(base.DEADLINE)
        self.assertEqual(1, len(self.ledger()))
        return answer.result(base.DEADLINE)

    def once_closed(self, server):
        closed = threading.Event()
        self.wrap(server, 'stop', lambda real: (real(), closed.set()))
        return closed

    @base.as_on_stock
    def test_with_a_conductors_request_under_way(self):
        self.assertEqual('ACTIVE', self.stop_during(self.boot)['status'])

    def test_with_a_request_under_way_on_novas_topic(self):
        spec = self.spec()
        answer = self.stop_during(lambda: self.select(spec, base.new_uuids(1)))
        self.assertEqual(['host0'], base.first_hosts(answer))
