"""One run: a new lab, load, faults, rest, and snapshots to judge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
import contextlib
import dataclasses
import logging
import pathlib
import time

from lab.cloud import Lab
from lab.errors import LabError
from lab.faults import plan
from lab.faults import record as records
from lab.faults import rolling
from lab.faults import settings
from lab.faults import stage
from lab.faults import views
from lab.faults.checker import verdict
from lab.faults.history import History
from lab.faults.history import Phase
from lab.faults.injector import Injector
from lab.faults.message_proxy import MessageProxy
from lab.faults.placement_proxy import PlacementProxy
from lab.faults.watcher import Watcher
from lab.faults.workload import Workload
from lab.spec import Spec

LOG = logging.getLogger(__name__)

RECORD = 'record.json'
# Seconds that the cloud gets to finish its work and sweep up.
SETTLE = 75.0


def with_faults(
    directory: pathlib.Path,
    seed: int,
    count: int,
    protected: bool = True,
    only: Sequence[str] = (),
) -> records.Record:
    with running(directory, History(seed), protected) as run:
        with run.workload.running():
            injector = Injector(run.lab, run.record.history, *run.proxies)
            injector.run(plan.make(seed, count, only))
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
        deadline = time.time() + SETTLE
        while True:
            snapshot = self.watcher.after(time.time())
            if snapshot is None or self.workload.errors:
                raise LabError('The run itself failed; see the error above.')
            if time.time() > deadline:
                break
            judged = verdict.check([snapshot], self.record.history)
            curable = set(judged.violations) & set(verdict.of_state(snapshot))
            if not curable and not self.workload.under_way():
                break
        LOG.info('Asking the schedulers what they see')
        snapshot.answers = views.ask(self.lab, snapshot)
        self.record.snapshots.append(snapshot)


@contextlib.contextmanager
def running(
    directory: pathlib.Path, history: History, protected: bool
) -> Iterator[Run]:
    """A new lab behind the proxies. The record is saved when it ends."""
    lab = Lab.create(directory, Spec(protected, settings=settings.COMMON))
    record = records.Record(history)
    with contextlib.ExitStack() as stack:
        stack.callback(records.save, record, lab.directory / RECORD)
        placement = PlacementProxy(history, 1.5 * settings.PLACEMENT_TIMEOUT)
        stack.callback(placement.close)
        messages = MessageProxy(history.seed)
        stack.callback(messages.close)
        settings.connect_proxies(lab, placement, messages)
        stack.enter_context(lab)
        prepared = stage.prepare(lab)
        watcher = Watcher(lab, history)
        stack.callback(watcher.close)
        workload = Workload(prepared, watcher, history)
        yield Run(lab, (placement, messages), watcher, workload, record)
