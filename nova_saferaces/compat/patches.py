"""Installs the rows of the table, and takes them out again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
import contextlib
import functools
import inspect
from typing import Any

from oslo_utils import importutils

from nova_saferaces import conf
from nova_saferaces.compat import table

#: The services for which `install` has run.
protected: set[str] = set()
# For each row that is installed, the call that takes it out.
_undo: dict[str, Callable[[], object]] = {}


def hook(service: str) -> None:
    """Have Nova call `startup` when it builds this service."""
    for row in table.rows_of(service):
        if row.group.is_hook:
            _install(row)


def install(service: str, switches: conf.Switches) -> None:
    """Install each of the service's rows whose switch is on, once."""
    for row in table.rows_of(service):
        if row.is_on(switches):
            _install(row)
    protected.add(service)


def uninstall() -> None:
    while _undo:
        _undo.popitem()[1]()
    protected.clear()


@contextlib.contextmanager
def replaced(name: str, value: object) -> Iterator[None]:
    """Apply a `replace` row whose object is only known at run time."""
    (row,) = (row for row in table.ROWS if row.name == name)
    undo = _set(*table.locate(row.name), value)
    try:
        yield
    finally:
        undo()


def _install(row: table.Row) -> None:
    if not row.ours or row.name in _undo:
        return
    owner, name = table.locate(row.name)
    key = row.name.partition('[')[2].rstrip(']')
    if row.action == 'listen':
        from sqlalchemy import event

        ours = importutils.import_class(row.ours)
        listener = getattr(owner, name), key, ours
        event.listen(*listener)
        _undo[row.name] = functools.partial(event.remove, *listener)
    elif key:  # Nova imports what the item names.
        items = getattr(owner, name)
        _undo[row.name] = _set(owner, name, {**items, key: row.ours})
    else:
        ours = importutils.import_class(row.ours)
        if row.action == 'wrap':
            ours = _wrapper(owner, name, ours)
        _undo[row.name] = _set(owner, name, ours)


def _wrapper(owner: object, name: str, ours: Callable[..., object]) -> object:
    """Calls `ours` with Nova's callable, followed by Nova's arguments."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> object:
        return ours(stock, *args, **kwargs)

    declared = inspect.getattr_static(owner, name)
    takes_no_self = isinstance(declared, (classmethod, staticmethod))
    return staticmethod(call) if takes_no_self else call


def _set(owner: object, name: str, value: object) -> Callable[[], None]:
    stock = inspect.getattr_static(owner, name)
    setattr(owner, name, value)
    return functools.partial(setattr, owner, name, stock)
