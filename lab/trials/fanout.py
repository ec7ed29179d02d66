"""Keeps Nova's fanout messages from the schedulers, inside RabbitMQ."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib

from lab import rabbitmq
from lab import waiting
from lab.cloud import Lab

_EXCHANGE = 'scheduler_fanout'


@contextlib.contextmanager
def lost(lab: Lab, method: str) -> Iterator[None]:
    """Divert the fanouts until the block has ended and `method` was sent."""
    bindings = [
        (found['destination_name'], _EXCHANGE, found['routing_key'])
        for found in rabbitmq.control(
            lab.site, 'list_bindings', f'--vhost={lab.site.vhost()}'
        )
        if found['source_name'] == _EXCHANGE
    ]
    with (
        rabbitmq.connect(lab.site) as connection,
        contextlib.ExitStack() as undo,
    ):
        channel = connection.channel()
        sink = channel.queue_declare(exclusive=True).queue
        channel.queue_bind(sink, _EXCHANGE)
        for binding in bindings:
            channel.queue_unbind(*binding)
            undo.callback(channel.queue_bind, *binding)
        yield

        def caught() -> bool:
            message = channel.basic_get(sink, no_ack=True)
            return message is not None and method in str(message.body)

        waiting.until(caught, f'a fanout of {method}', 30, interval=0.05)
