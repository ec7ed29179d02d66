"""Serves the topic on which a request cannot reach a stock scheduler."""

from __future__ import annotations

import time
from typing import Any

from nova import rpc
from nova.objects import base
import oslo_messaging as messaging

from nova_saferaces import presence

# A conductor sends its request right after the ping is answered.
_DRAIN = 1.0


class _Selections:
    def __init__(self, manager: Any) -> None:
        self.target = manager.target
        self.select_destinations = manager.select_destinations


class _Ping:
    target = messaging.Target(namespace=presence.NAMESPACE, version='1.0')

    def __init__(self) -> None:
        self.is_serving = True
        self.last_answered = -_DRAIN

    def ping(self, context: Any) -> bool:
        if self.is_serving:
            self.last_answered = time.monotonic()
        return self.is_serving


class Topic:
    def __init__(self, manager: Any) -> None:
        self._ping = _Ping()
        self._announcement = presence.Announcement()
        self._server = rpc.get_server(
            messaging.Target(topic=presence.TOPIC, server=manager.host),
            [_Selections(manager), self._ping],
            base.NovaObjectSerializer(),
        )
        self._server.start()
        self.announce()

    def announce(self) -> None:
        if self._ping.is_serving:
            self._announcement.renew()

    def close(self) -> None:
        """Turn conductors away, then finish the requests already sent."""
        self._ping.is_serving = False
        self._announcement.withdraw()
        drained = self._ping.last_answered + _DRAIN
        time.sleep(max(0, drained - time.monotonic()))
        self._server.stop()
        self._server.wait()
