"""Asks the workers behind a host name whether they are protected."""

from __future__ import annotations

import collections
import functools
from typing import Any

from nova import context as nova_context
from nova import rpc
import oslo_messaging as messaging

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces import threads
from nova_saferaces.coordination import service_registry

# Enough to reach every worker even while another caller pings them too.
_FEWEST_PINGS = 12
_MOST_PINGS = 512


class Broker:
    def __init__(self, url: str | None, timeout: float) -> None:
        """Starts to connect. With no `url`, to the one in nova.conf."""
        self._url, self._timeout = url, timeout
        self.reconnect()

    def reconnect(self) -> None:
        """Forget how the last test of the connection went."""
        self._connecting = threads.Call(self._timeout, self._connect)

    def check(self, name: str) -> None:
        try:
            self._connecting.result()
        except Exception as error:
            cause = error_messages.of_broker(name, error)
            raise errors.Failure(cause) from error

    def ask(self, topic: str, host: str) -> list[Any]:
        """Each protected worker's introduction, and None for a stock one."""
        client = self._connecting.result().prepare(topic=topic, server=host)
        context = nova_context.get_admin_context()
        workers: dict[str | None, Any] = {}
        answers: collections.Counter[str | None] = collections.Counter()
        # The broker hands a host's messages to its workers in rotation. So
        # ping until each worker that has answered has done so three times.
        for sent in range(1, _MOST_PINGS):
            try:
                answer = client.call(
                    context, 'ping', arg=service_registry.QUESTION
                )
            except messaging.MessagingTimeout:
                if workers:
                    raise errors.Failure(
                        'one of its workers did not answer'
                    ) from None
                break
            introduction = answer.get(service_registry.QUESTION)
            worker = introduction and introduction['worker']
            workers[worker] = introduction
            answers[worker] += 1
            is_done = sent >= _FEWEST_PINGS and min(answers.values()) > 2
            if worker is None or is_done:
                break
        return list(workers.values())

    @functools.cached_property
    def _client(self) -> messaging.RPCClient:
        return messaging.get_rpc_client(
            rpc.create_transport(rpc.get_transport_url(self._url)),
            messaging.Target(namespace='baseapi', version='1.0'),
            serializer=rpc.RequestContextSerializer(None),
            timeout=self._timeout,
            retry=0,
        )

    def _connect(self) -> messaging.RPCClient:
        # Tests the connection: unlike a call, a cast fails with the cause.
        self._client.prepare(topic='saferaces_status').cast(
            nova_context.get_admin_context(), 'ping', arg=None
        )
        return self._client
