"""One run: a new lab, load, faults, rest, and snapshots to judge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import pathlib
import time

from lab.cloud import Lab
from lab.errors import LabError
from lab.faults import cluster
from lab.faults import database
from lab.faults import evidence
from lab.faults import guest_log
from lab.faults import plan
from lab.faults import record as records
from lab.faults import rolling
from lab.faults import settings
from lab.faults import settling
from lab.faults import stage
from lab.faults import views
from lab.faults.casts import Casts
from lab.faults.checker import verdict
from lab.faults.history import History
from lab.faults.history import Phase
from lab.faults.host_failures import HostFailures
from lab.faults.injector import Injector
from lab.faults.message_proxy import MessageProxy
from lab.faults.placement_proxy import PlacementProxy
from lab.faults.watcher import Watcher
from lab.faults.workload import Workload
from lab.spec import Spec

LOG = logging.getLogger(__name__)

RECORD = 'record.json'


def with_faults(
    directory: pathlib.Path,
    seed: int,
    count: int,
    protected: bool = True,
    only: Sequence[str] = (),
    ha: bool = False,
) -> records.Record:
    with running(directory, History(seed), protected, ha) as run:
        run.workload.populate()
        with run.workload.running():
            injector = Injector(run.lab, run.record.history, *run.proxies)
            injector.run(plan.make(seed, count, only, ha))
        run.observe()
    return run.record


def with_rolling_restarts(
    directory: pathlib.Path, seed: int
) -> records.Record:
    history = History(seed, rolling=True, phases=[Phase(0, 'stock')])
    with running(directory, history, protected=False) as run:
        for protected in True, False:
            with run.workload.running():
                time.sleep(rolling.DWELL)
                rolling.roll(run.lab, history, protected)
            run.observe()
    return run.record


@dataclasses.dataclass
class Run:
    lab: Lab
    proxies: tuple[PlacementProxy, MessageProxy]
    watcher: Watcher
    workload: Workload
    record: records.Record

    def observe(self) -> None:
        """Let the cloud come to rest, and add a snapshot of it."""
        LOG.info('Letting the cloud settle')
        lab, history = self.lab, self.record.history
        snapshot = settling.wait(lab, history, self.workload.under_way)
        if self.watcher.after(snapshot.at) is None or self.workload.errors:
            raise LabError('The run itself failed; see the error above.')
        history.fences = database.fences(lab)
        history.refusals = evidence.refusals(lab)
        history.guest_starts = guest_log.read(lab.directory)
        if any(verdict.of_state(snapshot)):
            LOG.info('Running the audit')
            with concurrent.futures.ThreadPoolExecutor() as pool:
                by_default = pool.submit(evidence.audit, lab)
                snapshot.audited = evidence.audit(lab, '--grace', '0')
                snapshot.audited_by_default = by_default.result()
        LOG.info('Asking the schedulers what they see')
        snapshot.answers = views.ask(lab, snapshot)
        self.record.snapshots.append(snapshot)


@contextlib.contextmanager
def running(
    directory: pathlib.Path,
    history: History,
    protected: bool,
    ha: bool = False,
) -> Iterator[Run]:
    """A new lab behind the proxies. The record is saved when it ends."""
    spec = Spec(protected, ha=ha, settings=settings.COMMON)
    lab = Lab.create(directory, spec)
    record = records.Record(history)
    with contextlib.ExitStack() as stack:
        stack.callback(records.save, record, lab.directory / RECORD)
        placement = PlacementProxy(history, 1.5 * settings.PLACEMENT_TIMEOUT)
        stack.callback(placement.close)
        casts = Casts(history, functools.partial(database.is_fenced, lab))
        messages = MessageProxy(history.seed, casts)
        stack.callback(messages.close)
        settings.connect_proxies(lab, placement, messages)
        if ha:
            settings.skew_clocks(lab)
            stack.enter_context(cluster.distant_route(lab))
        stack.enter_context(lab)
        prepared = stage.prepare(lab)
        watcher = Watcher(lab, history)
        stack.callback(watcher.close)
        hosts = HostFailures(lab, prepared, watcher)
        workload = Workload(prepared, watcher, history, hosts)
        yield Run(lab, (placement, messages), watcher, workload, record)
