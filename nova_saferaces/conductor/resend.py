"""Sends a scheduling request again when that is safe, or gives it up."""

from __future__ import annotations

from collections.abc import Sequence
import contextlib
import threading
import time
from typing import Any

from nova import exception
from nova import rpc
from nova.objects import base
from nova.scheduler import utils
from nova.scheduler.client import query
from oslo_config import cfg
from oslo_log import log as logging
import oslo_messaging as messaging

from nova_saferaces import conf
from nova_saferaces.claims import request as requests
from nova_saferaces.conductor import give_up
from nova_saferaces.coordination import resend_topic
from nova_saferaces.db import outages
from nova_saferaces.db import schema

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

_UNANSWERED = (messaging.MessagingTimeout, messaging.MessageDeliveryFailure)
_PING_TIMEOUT = 5
# After an unanswered ping, how long requests go without another.
_PING_PAUSE = 30
# A scheduler that stops serves its topic for a second after its last ping.
_LOOK_LASTS = 0.5


class QueryClient(query.SchedulerQueryClient):
    def __init__(self) -> None:
        super().__init__()
        self._protected = query.SchedulerQueryClient()
        stock = self._protected.scheduler_rpcapi.client
        self._protected.scheduler_rpcapi.client = rpc.get_client(
            stock.target(topic=resend_topic.TOPIC),
            version_cap=stock.version_cap,
            serializer=base.NovaObjectSerializer(),
        )
        self._pinger = rpc.get_client(
            messaging.Target(
                topic=resend_topic.TOPIC,
                namespace=resend_topic.NAMESPACE,
                version='1.0',
            )
        ).prepare(timeout=_PING_TIMEOUT)
        self._silent: tuple[frozenset[str], float] = (frozenset(), 0)
        self._announced: frozenset[str] = frozenset()
        self._looking = threading.Lock()
        self._look_again_at = 0.0
        self._is_served = False

    def select_destinations(
        self,
        context: Any,
        spec_obj: Any,
        instance_uuids: Sequence[str],
        return_objects: bool = False,
        return_alternates: bool = False,
    ) -> Any:
        call = (
            context,
            spec_obj,
            instance_uuids,
            return_objects,
            return_alternates,
        )
        if not instance_uuids or not schema.is_available():
            return super().select_destinations(*call)
        watch = None
        if conf.is_on('release_claims') and not utils.request_is_rebuild(
            spec_obj
        ):
            watch = give_up.Watch(
                requests.Request(context, spec_obj, instance_uuids)
            )
        sent = 0
        try:
            if not self._can_resend(context):
                return super().select_destinations(*call)
            while True:
                try:
                    sent += 1
                    return self._protected.select_destinations(*call)
                except _UNANSWERED as error:
                    if sent > CONF.saferaces.resend_attempts:
                        raise
                    LOG.warning('Sending the request again after: %s', error)
        except Exception as error:
            # A refusal of the only copy leaves nothing running.
            refused = isinstance(error, exception.NoValidHost) and sent <= 1
            if watch and not refused:
                watch.give_up()
            raise

    def _can_resend(self, context: Any) -> bool:
        """Whether a scheduler that only claims once is there to ask."""
        if not conf.is_on('resend_requests'):
            return False
        # The requests of a burst share one look.
        with self._looking:
            if time.monotonic() >= self._look_again_at:
                self._is_served = self._is_topic_served(context)
                self._look_again_at = time.monotonic() + _LOOK_LASTS
            return self._is_served

    def _is_topic_served(self, context: Any) -> bool:
        # If the database does not say, the last that it said will do.
        with contextlib.suppress(*outages.ERRORS), outages.not_waiting():
            self._announced = resend_topic.announced()
        announced = self._announced
        silent, until = self._silent
        if not announced or (announced <= silent and time.monotonic() < until):
            return False
        try:
            return bool(self._pinger.call(context, 'ping'))
        except _UNANSWERED:
            LOG.warning("No protected scheduler answers; using Nova's topic")
            self._silent = (announced, time.monotonic() + _PING_PAUSE)
            return False
