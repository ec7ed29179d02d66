"""Turns values into text that is safe in a terminal or a spreadsheet."""

from __future__ import annotations

from collections.abc import Iterator
import re
import textwrap

# What a spreadsheet would run, and what a terminal would obey.
_FORMULA = re.compile(r'\s*[=+\-@]')
_CONTROL = re.compile(r'[\x00-\x09\x0b-\x1f\x7f-\x9f]')
_COMMAND = re.compile(
    r'"((?:nova-saferaces|(?:nova|placement)-manage|openstack) [^"]*)"[.,;]?'
)


class _Blank(str):
    """Sorts before numbers as well as before text."""

    def __lt__(self, other: object) -> bool:
        return other != ''

    def __gt__(self, other: object) -> bool:
        return False


def cell(value: object) -> object:
    if isinstance(value, (int, float)):
        return value
    if isinstance(value, dict):
        value = [f'{key}={cell(item)}' for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return ', '.join(str(cell(item)) for item in value)
    return _Blank() if value is None else printable(str(value))


def wrapped(value: object, width: int) -> object:
    if not value or not isinstance(value, str):
        return value
    return '\n'.join(lines(value, width))


def lines(sentence: str, width: int, indent: str = '') -> Iterator[str]:
    """A command that it quotes gets a line of its own, however long."""
    for number, part in enumerate(_COMMAND.split(sentence)):
        if number % 2:
            yield f'{indent}  {part}'
        else:
            yield from textwrap.wrap(
                part.strip(),
                width,
                initial_indent=indent,
                subsequent_indent=indent,
                break_long_words=False,
                break_on_hyphens=False,
            )


def csv_cell(value: object) -> object:
    shown = cell(value)
    is_formula = isinstance(shown, str) and _FORMULA.match(shown)
    return f"'{shown}" if is_formula else shown


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
