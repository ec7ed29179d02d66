"""Tells whether the code behind a row of the table is as Nova released it.

The source must hash to a value that some supported release has, and the
functions in memory must be the ones that this source defines.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
import functools
import hashlib
import importlib
import inspect
import pathlib
from typing import NamedTuple

from nova_saferaces.compat import table

#: Each line holds the name of a body, and its digests in all releases.
DATA = pathlib.Path(__file__).with_suffix('.txt')
#: The digest of a body that a release does not have.
ABSENT = '-'
#: The names of all the bodies that have a fingerprint.
WANTED = {name for row in table.ROWS for name in row.bodies}


class Body(NamedTuple):
    digest: str
    #: The line on which each of its functions starts, by dotted name.
    functions: dict[str, int]


def is_known_plugin(cls: type) -> bool:
    """Whether the table assumes this filter or weigher pure, as it is."""
    name = f'{cls.__module__}:{cls.__qualname__}'
    row = next((r for r in table.ROWS if r.is_plugin and r.name == name), None)
    if not row:
        return False
    rows = [r for r in table.ROWS if r.group is row.group and not r.is_plugin]
    rows.append(row)
    checked = {body for each in rows for body in each.bodies}
    return all(map(is_known, rows)) and all(
        f'{base.__module__}:*' in checked
        and getattr(inspect.getmodule(base), base.__name__, None) is base
        for base in cls.__mro__[:-1]
    )


def is_known(row: table.Row) -> bool:
    return all(
        _is_known(name, row.action == table.PURE) for name in row.bodies
    )


def _is_known(name: str, is_strict: bool) -> bool:
    """Unless `is_strict`, a function may be behind functools.wraps."""
    module, _, path = name.partition(':')
    body = _installed(module).get(name)
    if not body or body.digest not in _released().get(name, ()):
        return False
    if body.digest == ABSENT:
        return True
    file = importlib.import_module(module).__file__
    for function, line in body.functions.items():
        try:
            code = _code(*table.locate(f'{module}:{function}'), is_strict)
        except (AttributeError, KeyError):
            return False
        if code != (file, line):
            return False
    return path != '*' or not _has_added_methods(module, body)


def _code(owner: object, name: str, is_strict: bool) -> tuple[str, int]:
    """The file and line at which a function in memory was defined."""
    found = inspect.getattr_static(owner, name)
    found = getattr(
        found, 'fget' if isinstance(found, property) else '__func__', found
    )
    if not is_strict:
        found = inspect.unwrap(found)
        if getattr(found, '__module__', '') == 'oslo_messaging.rpc.server':
            # Its expected_exceptions does not use functools.wraps.
            found = inspect.unwrap(
                inspect.getclosurevars(found).nonlocals['func']
            )
    if not (inspect.isfunction(found) or inspect.ismethod(found)):
        raise AttributeError(name)  # A proxy can show another's code.
    return found.__code__.co_filename, found.__code__.co_firstlineno


def _has_added_methods(module: str, body: Body) -> bool:
    """Whether a class has been given a method in place of an inherited one."""
    return any(
        f'{cls.__name__}.{name}' not in body.functions
        and getattr(cls, name) is not getattr(super(cls, cls), name)
        for cls in vars(importlib.import_module(module)).values()
        if isinstance(cls, type) and cls.__module__ == module
        for name in vars(cls)
        if inspect.isroutine(getattr(super(cls, cls), name, None))
    )


@functools.lru_cache(maxsize=None)
def _released() -> dict[str, list[str]]:
    lines = map(str.split, DATA.read_text().splitlines())
    return {name: digests for name, *digests in lines}


@functools.lru_cache(maxsize=None)
def _installed(module: str) -> dict[str, Body]:
    try:
        file = inspect.getfile(importlib.import_module(module))
        return read(module, pathlib.Path(file).read_bytes())
    except ImportError:
        return read(module, b'')
    except (OSError, SyntaxError, ValueError):
        return {}  # Installed without its source, or changed since it loaded.


def read(module: str, source: bytes) -> dict[str, Body]:
    """The wanted bodies of a module, from its source."""
    tree = ast.parse(source)
    functions = dict(_functions(tree))
    lines = {
        name: min([node.lineno, *(d.lineno for d in node.decorator_list)])
        for name, node in functions.items()
    }
    bodies = {
        n: Body(ABSENT, {}) for n in WANTED if n.startswith(f'{module}:')
    }
    for name in bodies:
        path = name.partition(':')[2]
        if path == '*' and tree.body:
            bodies[name] = Body(digest(tree), lines)
        elif path in functions:
            bodies[name] = Body(digest(functions[path]), {path: lines[path]})
    return bodies


def _functions(
    scope: ast.Module | ast.ClassDef, prefix: str = ''
) -> Iterator[tuple[str, ast.FunctionDef]]:
    for node in scope.body:
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _functions(node, f'{prefix}{node.name}.')


def digest(node: ast.AST) -> str:
    """Blind to comments, docstrings, layout and the version of Python."""
    return hashlib.sha256(ascii(_plain(node)).encode()).hexdigest()[:12]


def _plain(node: object) -> object:
    if isinstance(node, list):
        return [_plain(each) for each in node if not _is_idle(each)]
    if not isinstance(node, ast.AST):
        return node
    kind, fields = type(node).__name__, dict(ast.iter_fields(node))
    if kind in ('Constant', 'Index'):  # Python 3.8 wraps a subscript in Index.
        return (
            _plain(fields['value']) if kind == 'Index' else (fields['value'],)
        )
    if kind == 'ExtSlice':  # Also 3.8.
        kind, fields = 'Tuple', {'elts': fields['dims']}
    if kind == 'JoinedStr':  # Python 3.12 leaves empty pieces in an f-string.
        fields['values'] = [
            each for each in fields['values'] if each.value != ''
        ]
    fields.pop('ctx', None)
    # Newer Pythons add fields, which are empty for older code.
    return kind, [(k, _plain(v)) for k, v in sorted(fields.items()) if v]


def _is_idle(node: object) -> bool:
    """A docstring, or the `pass` that stands in for one."""
    return isinstance(node, ast.Pass) or (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    )
