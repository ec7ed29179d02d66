"""Records metrics. Until `start` turns them on, every call does nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
import contextlib
import time
from typing import Any

from oslo_config import cfg

CONF = cfg.CONF

CONFLICT = 'conflict'
DUPLICATE_ABSORBED = 'duplicate_absorbed'
STALE_VIEW_CORRECTED = 'stale_view_corrected'
RECOVERY = 'recovery'
LATE_MESSAGE_REFUSED = 'late_message_refused'

#: For lack of a host, as opposed to a fault.
REFUSED = 'refused'
#: The outcome of a scheduling request, by the reason for it.
OUTCOMES = {
    '': 'placed',
    **dict.fromkeys(
        ('no_candidates', 'no_host_passes', 'request_filter'), REFUSED
    ),
    **dict.fromkeys(
        (
            'cell_down',
            'conflicts',
            'database_down',
            'error',
            'holds_resources',
            'lease_timeout',
            'no_scheduler',
            'placement_down',
            'request_over',
        ),
        'failed',
    ),
}
#: Where a request's candidates came from, or that Nova's own code had it.
PATHS = ('index', 'query', 'nova')
#: Of a comparison in shadow mode.
VERDICTS = ('same', 'prevented', 'different', 'unclear')

_recorder: Any = None


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Time a block, however it ends."""
    began = time.monotonic()
    try:
        yield
    finally:
        if _recorder:
            _recorder.record('phases', name, time.monotonic() - began)


def count(event: str, amount: int = 1) -> None:
    """`event` is one of this module's constants."""
    if _recorder and amount:
        _recorder.record('events', event, amount)


def request_ended(reason: str, path: str | None = None) -> None:
    count(f'request:{reason}')
    count(f'path:{path}', bool(path))


def compared(verdict: str) -> None:
    count(f'shadow:{verdict}')


def lease_waited(kind: str, seconds: float) -> None:
    """`kind` is a lease's name; what follows a colon in it is dropped."""
    if _recorder:
        _recorder.record('lease_waits', kind.partition(':')[0], seconds)


def set_findings(counts_by_kind: Mapping[str, int]) -> None:
    """Replace the last audit's findings. Give 0 for a kind with none."""
    if _recorder:
        _recorder.record('findings', '', (time.time(), dict(counts_by_kind)))


def set_gauge(name: str, values: Mapping[str, float], lifetime: float) -> None:
    """Replace all of its series, for so many seconds."""
    if _recorder:
        expiry = time.time() + lifetime
        _recorder.record(f'gauge:{name}', '', (expiry, dict(values)))


def start(service: str) -> None:
    """Turn metrics on in this process and its forks, if nova.conf says so."""
    global _recorder
    if CONF.saferaces.metrics_port and not _recorder:
        from nova_saferaces.metrics import recorder

        _recorder = recorder.Recorder(service)
