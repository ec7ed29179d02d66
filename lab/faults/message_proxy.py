"""A loopback AMQP 0-9-1 proxy that loses, holds and duplicates deliveries.

To lose a message it acknowledges it in the consumer's place. To duplicate
one it turns the consumer's acknowledgement into a requeue, so that the broker
delivers it again, as it does when a real acknowledgement is lost. A held
message stays unacknowledged, while the connection's other frames pass it.
"""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
import dataclasses
import io
import random
import socket
import socketserver
import struct
import threading

from lab.faults.casts import Casts
from lab.faults.history import LOSE
from lab.faults.history import Cast
from lab.faults.proxy import Proxy

DUPLICATE = 'duplicate'

# Text by which to know each kind of message, in oslo.messaging's envelope.
SCHEDULE = rb'\"method\": \"select_destinations\"'
SELECTIONS = rb'\"result\": [[{\"nova_object.name\": \"Selection\"'
AGGREGATES = rb'\"method\": \"update_aggregates\"'
INSTANCES = rb'_instance_info\"'
BUILD = rb'\"method\": \"schedule_and_build_instances\"'
TARGETS = {
    LOSE: (SCHEDULE, SELECTIONS, AGGREGATES, INSTANCES),
    DUPLICATE: (SCHEDULE, AGGREGATES, INSTANCES, BUILD),
}
SHARE = 0.7

PREAMBLE_SIZE = 8
FRAME_HEAD = struct.Struct('>BHI')
FRAME_END = b'\xce'
METHOD, HEADER, BODY = 1, 2, 3
DELIVER = struct.pack('>HH', 60, 60)
ACK = struct.pack('>HH', 60, 80)
REJECT = struct.pack('>HH', 60, 90)


@dataclasses.dataclass
class Frame:
    kind: int
    channel: int
    payload: bytes

    def __bytes__(self) -> bytes:
        head = FRAME_HEAD.pack(self.kind, self.channel, len(self.payload))
        return head + self.payload + FRAME_END

    def is_method(self, method: bytes) -> bool:
        return self.kind == METHOD and self.payload.startswith(method)


def read_frames(stream: io.BufferedIOBase) -> Iterator[Frame]:
    while len(head := stream.read(FRAME_HEAD.size)) == FRAME_HEAD.size:
        kind, channel, size = FRAME_HEAD.unpack(head)
        rest = stream.read(size + 1)
        if len(rest) <= size:
            return
        yield Frame(kind, channel, rest[:-1])


class MessageProxy(Proxy, socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, seed: int, casts: Casts) -> None:
        super().__init__(('127.0.0.1', 0), _Connection)
        self.port = self.server_address[1]
        self.broker_port = 0
        self.casts = casts
        self._random = random.Random(seed)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def fate(self, body: bytes) -> str | None:
        fault = self._fault
        if (
            fault is None
            or not any(mark in body for mark in TARGETS[fault.kind])
            or self._random.random() >= SHARE
        ):
            return None
        fault.hits += 1
        return fault.kind


class _Connection(socketserver.StreamRequestHandler):
    server: MessageProxy
    disable_nagle_algorithm = True

    def handle(self) -> None:
        address = ('127.0.0.1', self.server.broker_port)
        self._to_requeue: set[tuple[int, bytes]] = set()
        self._writing = threading.Lock()
        self._delivering = threading.Lock()
        with contextlib.suppress(OSError):
            with socket.create_connection(address) as self._broker:
                self._broker.setsockopt(
                    socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
                )
                threading.Thread(target=self._deliver, daemon=True).start()
                try:
                    self._broker.sendall(self.rfile.read(PREAMBLE_SIZE))
                    self._relay_client()
                finally:
                    self._broker.shutdown(socket.SHUT_RDWR)

    def _send_to_broker(self, frame: Frame) -> None:
        with self._writing:
            self._broker.sendall(bytes(frame))

    def _send_to_client(self, *frames: Frame) -> None:
        with self._delivering:
            self.request.sendall(b''.join(map(bytes, frames)))

    def _relay_client(self) -> None:
        for frame in read_frames(self.rfile):
            tag = frame.payload[4:12]
            if frame.is_method(ACK) and (frame.channel, tag) in (
                self._to_requeue
            ):
                self._to_requeue.remove((frame.channel, tag))
                frame.payload = REJECT + tag + b'\1'
            self._send_to_broker(frame)

    def _deliver(self) -> None:
        with contextlib.suppress(OSError):
            try:
                with self._broker.makefile('rb') as stream:
                    self._relay_broker(read_frames(stream))
            finally:
                self.request.shutdown(socket.SHUT_RDWR)

    def _relay_broker(self, frames: Iterator[Frame]) -> None:
        # A delivery is a method frame, a header frame and body frames.
        partial: dict[int, list[Frame]] = {}
        for frame in frames:
            if frame.is_method(DELIVER):
                partial[frame.channel] = [frame]
            elif frame.channel in partial:
                partial[frame.channel].append(frame)
                _, header, *parts = partial[frame.channel]
                [size] = struct.unpack_from('>Q', header.payload, 4)
                if sum(len(part.payload) for part in parts) >= size:
                    self._dispatch(partial.pop(frame.channel))
            else:
                self._send_to_client(frame)

    def _dispatch(self, frames: list[Frame]) -> None:
        method, _, *parts = frames
        # The delivery tag follows the consumer tag, a counted string.
        offset = 5 + method.payload[4]
        tag = method.payload[offset : offset + 8]
        redelivered = method.payload[offset + 8] & 1
        body = b''.join(part.payload for part in parts)
        fate = cast = None
        if not redelivered:
            cast = self.server.casts.strike(body)
            fate = cast.fate if cast else self.server.fate(body)
        if fate == LOSE:
            ack = Frame(METHOD, method.channel, ACK + tag + b'\0')
            self._send_to_broker(ack)
        elif cast:
            threading.Thread(
                target=self._hold, args=(cast, frames), daemon=True
            ).start()
        else:
            if fate == DUPLICATE:
                self._to_requeue.add((method.channel, tag))
            self._send_to_client(*frames)

    def _hold(self, cast: Cast, frames: list[Frame]) -> None:
        self.server.casts.hold(cast)
        # If the connection has broken, the broker has delivered it anew.
        with contextlib.suppress(OSError):
            self._send_to_client(*frames)
