"""Compares the installed Nova with the table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
import inspect
from typing import NamedTuple

from nova_saferaces import conf
from nova_saferaces.compat import fingerprints
from nova_saferaces.compat import table

KNOWN = 'known'
#: Its code is in no supported release. The service warns, and starts.
UNKNOWN_BODY = 'unknown body'
#: It is missing or takes other parameters. The service does not start.
DIFFERS = 'differs'
OFF = 'off'


class Result(NamedTuple):
    row: table.Row
    state: str
    #: For DIFFERS, a sentence that says how.
    difference: str | None = None


def compare(
    rows: Iterable[table.Row], switches: conf.Switches | None = None
) -> Iterator[Result]:
    """Skips optional rows that Nova lacks. With no `switches`, all are on."""
    for row in rows:
        difference = _difference(row)
        if difference and row.is_optional:
            continue
        # What we only bypass or assume pure, we can do without.
        if difference and (
            row.parameters or row.action not in ('bypass', table.PURE)
        ):
            yield Result(row, DIFFERS, f'{row.dotted} {difference}')
        elif switches and not row.is_on(switches):
            yield Result(row, OFF)
        else:
            is_known = not difference and fingerprints.is_known(row)
            yield Result(row, KNOWN if is_known else UNKNOWN_BODY)


def differences(results: Iterable[Result]) -> str:
    return '; '.join(sorted({r.difference for r in results if r.difference}))


def unknown_bodies(results: Iterable[Result]) -> str:
    names = {r.row.dotted for r in results if r.state == UNKNOWN_BODY}
    if not names:
        return ''
    return (
        f'the plugin relies on code that is not as in any supported release '
        f'of Nova: {", ".join(sorted(names))}'
    )


def _difference(row: table.Row) -> str | None:
    try:
        owner, name = table.locate(row.name)
        if name == '*' or _is_set_by_constructor(owner, name):
            return None
        target = getattr(owner, name)
    except (ImportError, AttributeError):
        return 'is missing'
    if (expected := row.parameters) is None:
        return None
    actual = list(inspect.signature(target).parameters)
    # A wrapper that hides the signature, as tracing and test doubles do.
    if actual[-2:] == ['args', 'kwargs']:
        return None
    if expected[-1:] == ['...']:
        expected, actual = expected[:-1], actual[: len(expected) - 1]
    return None if actual == expected else f'takes ({", ".join(actual)})'


def _is_set_by_constructor(owner: object, name: str) -> bool:
    """Judged by the names in its code: building one would open connections."""
    return not hasattr(owner, name) and any(
        name in constructor.__code__.co_names
        for base in getattr(owner, '__mro__', ())
        if inspect.isfunction(constructor := inspect.unwrap(base.__init__))
    )
