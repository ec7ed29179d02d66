"""Nova's own scheduler, beside ours in the same worker."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
import contextlib
import copy
import math
import time
from typing import Any

from nova import objects
from nova.scheduler.host_manager import HostState
from nova.scheduler.manager import SchedulerManager
from oslo_log import log as logging

from nova_saferaces import error_messages
from nova_saferaces import metrics
from nova_saferaces import threads
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import cells
from nova_saferaces.db import decisions
from nova_saferaces.db import outages
from nova_saferaces.scheduler import outcome
from nova_saferaces.scheduler import rankings
from nova_saferaces.scheduler.shadow import comparison

LOG = logging.getLogger(__name__)

# A worker compares one request in so many seconds at most, and spends at most
# this share of its time on that.
_PAUSE = 5
_SHARE = 0.1

_sampled: threads.Current[comparison.Sample] = threads.Current()


class HostManager(rankings.HostManager):
    """Keeps hosts and aggregates as Nova does, and only takes notes."""

    def __init__(self) -> None:
        super().__init__()
        self.filter_handler = rankings.FilterHandler()

    def get_filtered_hosts(
        self, hosts: Iterable[HostState], *args: Any, **kwargs: Any
    ) -> Iterable[HostState]:
        sample = _sampled.get()
        if sample and not sample.seen:
            hosts = list(hosts)
            sample.seen = comparison.summarize(hosts)
        return super().get_filtered_hosts(hosts, *args, **kwargs)


class Scheduler:
    def __init__(self, ours: SchedulerManager) -> None:
        self._ours = ours
        #: Call Nova's unbound methods on it.
        self.manager = copy.copy(ours)
        self.manager.host_manager = HostManager()
        self._background = threads.OneAtATime('shadow')
        self._due = -math.inf

    @contextlib.contextmanager
    def sampling(
        self, result: outcome.Outcome, spec: objects.RequestSpec
    ) -> Iterator[None]:
        """Nova decides in the block. Now and then, compare afterwards."""
        if time.monotonic() < self._due:
            yield
            return
        self._due = time.monotonic() + _PAUSE
        # A copy, since Nova changes it.
        request = requests.Request(
            result.context, spec.obj_clone(), result.instance_uuids
        )
        sample = comparison.Sample(request, result)
        try:
            with _sampled.set(sample):
                yield
        finally:
            sample.had_host = bool(rankings.current().best)
            # The process may have no thread to spare.
            with contextlib.suppress(RuntimeError):
                self._background.start(lambda: self._compare(sample))

    def _compare(self, sample: comparison.Sample) -> None:
        began, request = time.monotonic(), sample.request
        try:
            with outages.not_waiting(), cells.in_background():
                verdict = comparison.judge(self._ours.host_manager, sample)
        except Exception as error:
            cause = error_messages.describe(error)
            LOG.warning('Shadow mode cannot compare a request: %s', cause)
            verdict = comparison.Verdict(
                comparison.UNCLEAR, 'the comparison failed', cause
            )
        self._due = began + max(_PAUSE, (time.monotonic() - began) / _SHARE)
        metrics.compared(verdict.name)
        decisions.add(
            decisions.COMPARISON,
            request.context.request_id,
            request.instance_uuids[0],
            {'text': verdict.detail},
            f'{verdict.name}: {verdict.reason}',
        )
