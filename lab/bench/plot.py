"""The results as a picture for the docs."""

from __future__ import annotations

from collections.abc import Sequence
import pathlib
from typing import Any

import matplotlib
from matplotlib import figure
from matplotlib import ticker

from lab.bench import plan
from lab.bench.results import Result

_COLOURS = {
    plan.STOCK: '#d55e00',
    plan.PROTECTED: '#0072b2',
    plan.FLOOR: '#888888',
}
_BAR = 0.27


def draw(results: Sequence[Result], path: pathlib.Path) -> None:
    picture = figure.Figure(figsize=(10, 6), layout='constrained')
    left, right = picture.subplots(1, 2, width_ratios=(2, 3))
    _by_size(left, [r for r in results if r.case == 'everyday'])
    compared = [r for r in results if r.contender == plan.STOCK] or results
    sizes = [result.hosts for result in compared]
    hosts = max(sizes, key=sizes.count)
    _by_case(right, [r for r in results if r.hosts == hosts])
    right.set_title(f'{hosts:,} hosts')
    # Text stays text, which keeps the file small.
    with matplotlib.rc_context({'svg.fonttype': 'none'}):
        picture.savefig(path, metadata={'Date': None, 'Creator': None})


def _by_size(axes: Any, results: Sequence[Result]) -> None:
    axes.set(title=plan.CASES['everyday'].title, xlabel='Hosts')
    if not results:
        return
    for contender, colour in _COLOURS.items():
        own = [r for r in results if r.contender == contender]
        sizes, times = [r.hosts for r in own], [r.p50 for r in own]
        axes.loglog(sizes, times, 'o-', color=colour, label=contender)
    axes.set_ylabel('Median milliseconds')
    axes.set_xticks(sorted({result.hosts for result in results}))
    _plain_numbers(axes.xaxis, axes.yaxis)
    axes.legend(frameon=False)


def _by_case(axes: Any, results: Sequence[Result]) -> None:
    cases = list(dict.fromkeys(result.case for result in results))
    for result in results:
        offset = list(_COLOURS).index(result.contender) - 1
        bars = axes.barh(
            cases.index(result.case) + offset * _BAR,
            result.p50,
            _BAR,
            color=_COLOURS[result.contender],
            log=True,
        )
        axes.bar_label(bars, fmt='{:,.0f}', padding=3, fontsize=8)
    axes.set_yticks(range(len(cases)), [plan.CASES[c].title for c in cases])
    axes.set_xlim(10, 4 * max(result.p50 for result in results))
    axes.set_xlabel('Median milliseconds')
    axes.invert_yaxis()
    _plain_numbers(axes.xaxis)


def _plain_numbers(*scales: Any) -> None:
    for scale in scales:
        scale.set_major_formatter('{x:,.0f}')
        scale.set_minor_formatter(ticker.NullFormatter())
