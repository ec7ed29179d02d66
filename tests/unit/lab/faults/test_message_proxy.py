import json
import socket
import struct
import threading

import ddt
import fixtures
from oslo_messaging._drivers import common as rpc_common
import testtools

from lab.faults import casts
from lab.faults import message_proxy as amqp
from lab.faults.history import Fault
from lab.faults.history import History

TAG = struct.pack('>Q', 7)
ACK = amqp.Frame(amqp.METHOD, 1, amqp.ACK + TAG + b'\0')
REQUEUE = amqp.Frame(amqp.METHOD, 1, amqp.REJECT + TAG + b'\1')
HEARTBEAT = amqp.Frame(8, 0, b'')
SCHEDULE = {'method': 'select_destinations'}
BUILD = {'method': 'build_and_run_instance', '_context_request_id': 'req-1'}


def delivery(message, redelivered=b'\0'):
    body = json.dumps(rpc_common.serialize_msg(message)).encode()
    method = amqp.DELIVER + b'\3abc' + TAG + redelivered + b'\0\0'
    return [
        amqp.Frame(amqp.METHOD, 1, method),
        amqp.Frame(amqp.HEADER, 1, struct.pack('>HHQH', 60, 0, len(body), 0)),
        amqp.Frame(amqp.BODY, 1, body[:50]),
        amqp.Frame(amqp.BODY, 1, body[50:]),
    ]


class Peer:
    def __init__(self, test, connection):
        connection.settimeout(10)
        self.socket = connection
        self.stream = connection.makefile('rb')
        test.addCleanup(self.close)

    def send(self, *frames):
        self.socket.sendall(b''.join(map(bytes, frames)))

    def receive(self, count=1):
        frames = amqp.read_frames(self.stream)
        return [next(frames) for _ in range(count)]

    def close(self):
        self.stream.close()
        self.socket.close()


@ddt.ddt
class MessageProxyTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.useFixture(fixtures.MockPatchObject(amqp, 'SHARE', 1))
        self.useFixture(fixtures.MockPatchObject(casts, 'AFTER_FENCE', 0))
        self.history = History()
        self.fenced = threading.Event()
        self.casts = casts.Casts(self.history, lambda _: self.fenced.wait(10))
        self.proxy = amqp.MessageProxy(0, self.casts)
        self.addCleanup(self.proxy.close)
        with socket.create_server(('127.0.0.1', 0)) as listener:
            self.proxy.broker_port = listener.getsockname()[1]
            address = ('127.0.0.1', self.proxy.port)
            self.consumer = Peer(self, socket.create_connection(address))
            self.broker = Peer(self, listener.accept()[0])
        self.consumer.send(b'AMQP\0\0\x09\1')
        self.assertEqual(b'AMQP\0\0\x09\1', self.broker.stream.read(8))

    def deliver(self, kind, frames):
        """Deliver and acknowledge; return what the broker is told."""
        with self.proxy.inflicting(Fault(kind, 0)):
            self.broker.send(*frames)
            self.assertEqual(frames, self.consumer.receive(len(frames)))
        self.consumer.send(ACK)
        return self.broker.receive()

    @ddt.data(
        SCHEDULE,
        {'method': 'update_aggregates'},
        {'method': 'delete_instance_info'},
        {'result': [[{'nova_object.name': 'Selection'}]]},
    )
    def test_a_lost_message_is_acknowledged_and_not_delivered(self, message):
        with self.proxy.inflicting(Fault('lose', 0)):
            self.broker.send(*delivery(message), HEARTBEAT)
            self.assertEqual([HEARTBEAT], self.consumer.receive())
        self.assertEqual([ACK], self.broker.receive())

    def test_a_duplicate_is_delivered_and_put_back(self):
        told = self.deliver('duplicate', delivery(SCHEDULE))
        self.assertEqual([REQUEUE], told)

    def test_the_second_copy_is_the_last(self):
        told = self.deliver('duplicate', delivery(SCHEDULE, b'\1'))
        self.assertEqual([ACK], told)

    def test_other_messages_pass(self):
        told = self.deliver('lose', delivery({'method': 'object_action'}))
        self.assertEqual([ACK], told)

    def test_a_host_gets_no_duplicate(self):
        self.assertEqual([ACK], self.deliver('duplicate', delivery(BUILD)))

    def test_a_fault_loses_one_cast_and_no_call(self):
        call = delivery({**BUILD, '_reply_q': 'q'})
        with self.casts.inflicting(Fault('lose', 0)):
            self.broker.send(*call, *delivery(BUILD), *delivery(BUILD))
            self.assertEqual(call + delivery(BUILD), self.consumer.receive(8))
        self.assertEqual([ACK], self.broker.receive())

    def test_a_late_cast_is_overtaken_until_its_fence(self):
        with self.casts.inflicting(Fault('late', 0)):
            self.broker.send(*delivery(BUILD), *delivery(SCHEDULE))
            self.assertEqual(delivery(SCHEDULE), self.consumer.receive(4))
        [cast] = self.history.casts
        self.assertEqual(
            ('late', 'req-1', None), (cast.fate, cast.request, cast.released)
        )
        self.fenced.set()
        self.assertEqual(delivery(BUILD), self.consumer.receive(4))

    def test_a_broker_that_dies_disconnects_the_consumer(self):
        self.broker.close()
        self.assertEqual(b'', self.consumer.stream.read())
