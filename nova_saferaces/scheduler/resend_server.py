"""Serves the topic on which a request cannot reach a stock scheduler."""

from __future__ import annotations

import functools
import threading
import time

from nova import rpc
from nova.context import RequestContext
from nova.objects import base
from nova.scheduler.manager import SchedulerManager
from oslo_log import log as logging
import oslo_messaging as messaging

from nova_saferaces.coordination import resend_topic
from nova_saferaces.db import outages

LOG = logging.getLogger(__name__)

# A conductor sends its request right after the ping is answered.
_DRAIN = 1.0


class _Selections:
    def __init__(self, manager: SchedulerManager) -> None:
        self.target = manager.target
        # Protected even if the mode has just changed: it may be a repeat.
        self.select_destinations = functools.partial(
            manager._select_with, None
        )


class _Ping:
    target = messaging.Target(namespace=resend_topic.NAMESPACE, version='1.0')

    def __init__(self) -> None:
        self.is_serving = True
        self.last_answered = -_DRAIN

    def ping(self, context: RequestContext) -> bool:
        if self.is_serving:
            self.last_answered = time.monotonic()
        return self.is_serving


class Topic:
    def __init__(self, manager: SchedulerManager) -> None:
        self._ping = _Ping()
        self._announcement = resend_topic.Announcement()
        self._server = rpc.get_server(
            messaging.Target(topic=resend_topic.TOPIC, server=manager.host),
            [_Selections(manager), self._ping],
            base.NovaObjectSerializer(),
        )
        self._closer = threading.Thread(target=self._drain, daemon=True)
        self._server.start()
        self.announce()

    @property
    def is_open(self) -> bool:
        return self._ping.is_serving

    def announce(self) -> None:
        if not self._ping.is_serving:
            return
        try:
            with outages.not_waiting():
                self._announcement.renew()
        except outages.ERRORS as error:
            # Until the next try succeeds, conductors use Nova's topic.
            LOG.warning('Cannot announce %s: %s', resend_topic.TOPIC, error)

    def close(self) -> None:
        """Turn conductors away. It does not wait, so Nova can stop too."""
        if self._ping.is_serving:
            self._ping.is_serving = False
            self._closer.start()

    def wait(self) -> None:
        """After `close`, until the requests already sent are answered."""
        self._closer.join()

    def _drain(self) -> None:
        with outages.not_waiting():
            self._announcement.withdraw()
        drained = self._ping.last_answered + _DRAIN
        time.sleep(max(0, drained - time.monotonic()))
        self._server.stop()
        self._server.wait()
