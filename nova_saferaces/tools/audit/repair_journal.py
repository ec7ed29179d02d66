"""The repair journal: a header, then one line of JSON before each write."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
import contextlib
import json
import os
from typing import IO, Any, Dict

from oslo_utils import timeutils

from nova_saferaces import errors
from nova_saferaces.tools.audit.findings import Finding

FORMAT = 'nova-saferaces-repair'
VERSION = 1

#: After these, nothing was written.
NOT_WRITTEN = (
    errors.ConcurrentChange,
    errors.WriteRefused,
    errors.LeaseLost,
    errors.LeaseTimeout,
)

Entry = Dict[str, Any]

_COMMON = {'number': int, 'kind': str, 'subject': str}
_FIELDS: dict[str, dict[str, type]] = {
    'allocations': {'situation': list, 'owner': list, 'consumers': dict},
    'membership': {
        'aggregate': str,
        'provider': str,
        'host': str,
        'before': bool,
    },
    'rows': {'situation': list, 'database': str, 'rows': list},
    'burial': {},
}
_CONSUMER = {'before': dict, 'after': dict, 'type': object}
_ROW = {'table': str, 'key': dict, 'before': object, 'after': object}


def default_name() -> str:
    return f'{FORMAT}-{timeutils.utcnow():%Y%m%dT%H%M%S}Z-{os.getpid()}.jsonl'


class Writer(contextlib.AbstractContextManager):
    """Makes the file at the first write, and never touches an older one."""

    def __init__(self, path: str, on_create: Callable[[str], None]) -> None:
        self._path = path
        self._directory = os.path.dirname(os.path.abspath(path))
        self._on_create = on_create
        self._file: IO[str] | None = None
        self._count = 0

    def check(self) -> None:
        """Fail now, and not after a long audit."""
        if os.path.lexists(self._path):
            raise errors.Failure(
                f'the journal {self._path} exists already; name a new file'
            )
        if not os.access(self._directory, os.W_OK | os.X_OK):
            raise errors.Failure(
                f'cannot make a journal in {self._directory}: it is missing '
                f'or not writable'
            )

    @contextlib.contextmanager
    def before(
        self, finding: Finding, change: str, **fields: object
    ) -> Iterator[None]:
        """Put an entry on disk, then let the block make the write."""
        self._count += 1
        at = f'{timeutils.utcnow():%FT%T.%f}Z'
        entry = {'kind': finding.kind, 'subject': finding.subject}
        entry['change'] = change
        self._append({'number': self._count, 'at': at, **entry, **fields})
        try:
            yield
        except NOT_WRITTEN:
            # Marked void, or undo could reverse a like change by another.
            self._append({'void': self._count})
            raise

    def __exit__(self, *exc_info: object) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # `_append` has raised it.
                self._file.close()

    def _append(self, line: Entry) -> None:
        try:
            file = self._file = self._file or self._create()
            file.write(json.dumps(line) + '\n')
            file.flush()
            os.fsync(file.fileno())
        except OSError as error:
            raise errors.Failure(
                f'cannot write the journal {self._path}: {error.strerror}'
            ) from error

    def _create(self) -> IO[str]:
        # A build request in it holds the server's user data.
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        file = open(os.open(self._path, flags, 0o600), 'w', encoding='utf-8')
        file.write(json.dumps({'format': FORMAT, 'version': VERSION}) + '\n')
        directory = os.open(self._directory, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
        self._on_create(self._path)
        return file


class Discard(Writer):
    """For recovery, which logs what it does and is not undone."""

    def __init__(self) -> None:
        super().__init__(os.devnull, lambda _: None)

    def _append(self, line: Entry) -> None:
        pass


def read(path: str, on_cut: Callable[[str], None]) -> list[Entry]:
    """The entries whose writes may have been made, oldest first."""
    lines = _lines_after_header(path)
    if lines and not _parse(lines[-1][1]):
        # No write follows a line that a crash cut short, but the file may as
        # well be an incomplete copy.
        on_cut(
            f'line {lines.pop()[0]} of {path} is cut short, so any change '
            f'from there on is not undone'
        )
    entries: dict[int, Entry] = {}
    for number, text in lines:
        line = _parse(text)
        if isinstance(line.get('void'), int):
            entries.pop(line['void'], None)
        elif _is_entry(line):
            entries[line['number']] = line
        else:
            raise errors.Failure(f'line {number} of {path} is damaged')
    return list(entries.values())


def _lines_after_header(path: str) -> list[tuple[int, str]]:
    """Those that are not blank, each with its number."""
    try:
        with open(path, encoding='utf-8-sig') as file:
            # In short pieces, since this may be any file at all.
            start = enumerate(iter(lambda: file.readline(1000), ''), 1)
            at, first = next(((n, t) for n, t in start if t.strip()), (0, ''))
            header = _parse(first)
            if header.get('format') != FORMAT:
                raise errors.Failure(f'{path} is not a repair journal')
            if (version := header.get('version')) != VERSION:
                raise errors.Failure(
                    f'{path} is a journal of version {version!r}; this '
                    f'release reads version {VERSION}'
                )
            return [(n, t) for n, t in enumerate(file, at + 1) if t.strip()]
    except OSError as error:
        raise errors.Failure(
            f'cannot read the journal {path}: {error.strerror}'
        ) from error
    except UnicodeDecodeError:
        raise errors.Failure(
            f'{path} is not a repair journal: it is not UTF-8'
        ) from None


def _parse(text: str) -> Entry:
    try:
        line = json.loads(text)
    except ValueError:
        return {}
    return line if isinstance(line, dict) else {}


def _is_entry(line: Entry) -> bool:
    fields = _FIELDS.get(str(line.get('change')))
    if fields is None or not _has(line, {**_COMMON, **fields}):
        return False
    if line['change'] == 'allocations':
        return all(
            _has(each, _CONSUMER) for each in line['consumers'].values()
        )
    return line['change'] != 'rows' or all(_has(r, _ROW) for r in line['rows'])


def _has(value: object, fields: Mapping[str, type]) -> bool:
    return isinstance(value, dict) and all(
        name in value and isinstance(value[name], kind)
        for name, kind in fields.items()
    )
