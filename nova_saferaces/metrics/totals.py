"""The totals of one machine's services, in a file that all add to.

prometheus-client's own multiprocess mode needs a variable set before it is
imported and a directory emptied between runs, which stock Nova does not do.
"""

from __future__ import annotations

import bisect
import fcntl
import itertools
import json
import pathlib
from typing import Any, Dict, Tuple, Union

BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)

#: {family: {service: {label: numbers}}}. A counter has one number; a
#: histogram has its sum and then a count for each bucket. The family
#: 'findings' is [time, {kind: count}] instead.
Totals = Dict[str, Any]
#: A count or seconds; for 'findings', the time and the counts by kind.
Sample = Union[float, Tuple[float, Dict[str, int]]]


def add_sample(
    totals: Totals, service: str, family: str, label: str, value: Sample
) -> None:
    if isinstance(value, tuple):
        totals[family] = list(value)
        return
    numbers = [value]
    if family != 'events':
        numbers += [0] * (len(BUCKETS) + 1)
        numbers[1 + bisect.bisect_left(BUCKETS, value)] = 1
    _add(totals, {family: {service: {label: numbers}}})


class File:
    def __init__(self, path: pathlib.Path) -> None:
        self._path = path

    def read(self) -> Totals:
        try:
            return json.loads(self._path.read_text())
        except (FileNotFoundError, ValueError):
            # Cut short by a power failure. Prometheus expects resets.
            return {}

    def add(self, more: Totals) -> None:
        # lockf, since a forked worker would inherit flock's lock.
        with self._path.with_suffix('.lock').open('a') as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            totals = self.read()
            _add(totals, more)
            # Readers take no lock, and the writer may be killed.
            draft = self._path.with_suffix('.new')
            draft.write_text(json.dumps(totals))
            draft.replace(self._path)


def _add(totals: Totals, more: Totals) -> None:
    for key, value in more.items():
        if key == 'findings':
            totals[key] = value
        elif isinstance(value, dict):
            _add(totals.setdefault(key, {}), value)
        else:
            pairs = itertools.zip_longest(
                totals.get(key, ()), value, fillvalue=0
            )
            totals[key] = [sum(pair) for pair in pairs]
