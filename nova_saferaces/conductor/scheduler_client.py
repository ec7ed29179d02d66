"""Sends a scheduling request again when that is safe, or gives it up."""

from __future__ import annotations

from collections.abc import Sequence
import contextlib
import threading
import time
from typing import Any

import cachetools
from nova import exception
from nova import objects
from nova import rpc
from nova.context import RequestContext
from nova.objects import base
from nova.scheduler import utils
from nova.scheduler.client import query
from oslo_config import cfg
from oslo_log import log as logging
import oslo_messaging as messaging

from nova_saferaces import conf
from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces.claims import release
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.conductor import failures
from nova_saferaces.conductor import operation
from nova_saferaces.coordination import resend_topic
from nova_saferaces.db import claim_journal
from nova_saferaces.db import decisions
from nova_saferaces.db import leases
from nova_saferaces.db import outages
from nova_saferaces.db import schema

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

UNANSWERED = (messaging.MessagingTimeout, messaging.MessageDeliveryFailure)
_PING_TIMEOUT = 5
# After an unanswered ping, how long requests go without another.
_PING_PAUSE = 30
# A scheduler that stops serves its topic for a second after its last ping.
_PING_VALID_FOR = 0.5


class QueryClient(query.SchedulerQueryClient):
    def __init__(self, switches: conf.Switches) -> None:
        super().__init__()
        self._switches = switches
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
        #: The schedulers that ignored a ping, and until when to skip them.
        self._silent: tuple[frozenset[str], float] = (frozenset(), 0)
        self._announced: frozenset[str] = frozenset()
        self._ping_lock = threading.Lock()
        self._last_ping: cachetools.TTLCache[object, bool]
        self._last_ping = cachetools.TTLCache(1, _PING_VALID_FOR)

    def select_destinations(
        self,
        context: RequestContext,
        spec_obj: objects.RequestSpec,
        instance_uuids: Sequence[str],
        **options: Any,
    ) -> operation.HostLists:
        call = (context, spec_obj, instance_uuids)
        if not instance_uuids or not schema.is_available():
            return super().select_destinations(*call, **options)
        request = None
        is_rebuild = utils.request_is_rebuild(spec_obj)
        if self._switches.release_claims and not is_rebuild:
            request = _SentRequest(
                requests.Request(context, spec_obj, instance_uuids)
            )
        sent = 0
        try:
            if not self._can_resend(context):
                return super().select_destinations(*call, **options)
            while True:
                try:
                    sent += 1
                    return self._protected.select_destinations(
                        *call, **options
                    )
                except UNANSWERED as error:
                    if sent > CONF.saferaces.resend_attempts:
                        raise
                    LOG.warning('Sending the request again after: %s', error)
                    text = 'No scheduler answered, so it was sent again.'
                    decisions.tell(
                        decisions.RESEND,
                        context.request_id,
                        instance_uuids,
                        text,
                    )
        except Exception as error:
            # If the only copy was refused, no scheduler can still claim.
            refused = isinstance(error, exception.NoValidHost) and sent <= 1
            if isinstance(error, UNANSWERED):
                metrics.request_ended('no_scheduler')
                text = f'{errors.NO_SCHEDULER} The conductor gave up.'
                decisions.tell(
                    decisions.UNANSWERED,
                    context.request_id,
                    instance_uuids,
                    text,
                )
            if request and not refused:
                request.abandon()
            raise

    def _can_resend(self, context: RequestContext) -> bool:
        """Whether a protected scheduler, safe to ask twice, is running."""
        if not self._switches.resend_requests:
            return False
        with self._ping_lock:  # The requests of a burst share one ping.
            return self._is_topic_served(context)

    @cachetools.cachedmethod(lambda self: self._last_ping, key=lambda *_: ())
    def _is_topic_served(self, context: RequestContext) -> bool:
        # If the database is down, go by its last answer.
        with contextlib.suppress(*outages.ERRORS), outages.not_waiting():
            self._announced = resend_topic.announced()
        announced = self._announced
        silent, until = self._silent
        if not announced or (announced <= silent and time.monotonic() < until):
            return False
        try:
            return bool(self._pinger.call(context, 'ping'))
        except UNANSWERED:
            LOG.warning("No protected scheduler answers; using Nova's topic")
            self._silent = (announced, time.monotonic() + _PING_PAUSE)
            return False


class _SentRequest:
    """Made before sending, to record what a failure must not free."""

    def __init__(self, request: requests.Request) -> None:
        """Raises NoValidHost, after which every caller of Nova's cleans up."""
        self._request = request
        self._facts = {u: self._facts_of(u) for u in request.instance_uuids}

    def abandon(self) -> None:
        """Free what a scheduler has claimed for it, or may yet claim."""
        failures.record_for_sweep(self._facts)
        # A build is freed later, when Nova buries it in cell0.
        if self._request.is_move:
            try:
                with outages.not_waiting():
                    self._free_destinations()
            except Exception as error:
                cause = error_messages.describe(error)
                LOG.warning('Cannot yet free what was claimed: %s', cause)

    def _facts_of(self, instance_uuid: str) -> claim_journal.Facts:
        if not self._request.is_move:
            return self._request.facts(servers.Server(instance_uuid, True))
        context = self._request.context
        try:
            server = servers.look_up_one(context, instance_uuid)
            held = allocations.read(context, instance_uuid)
            kept = release.providers_to_keep(context, server, held)
            return self._request.facts(server, kept=kept)
        except errors.PlacementUnavailable as error:
            cause = error_messages.describe(error)
            reason = errors.NO_PLACEMENT
        except outages.ERRORS as error:
            cause, reason = error_messages.describe(error), outages.MESSAGE
        LOG.warning('Cannot schedule the move of %s: %s', instance_uuid, cause)
        raise requests.failure(reason)

    def _free_destinations(self) -> None:
        # Long enough for the lease of a dead scheduler to run out.
        wait = min(CONF.saferaces.lease_wait, 2 * CONF.saferaces.lease_term)
        with leases.hold(self._request.lease_name, wait):
            for uuid, facts in self._facts.items():
                release.free_destination(
                    self._request.context, uuid, facts, must_be_idle=False
                )
