"""Keep a run's history and snapshots in a file, to check them again."""

from __future__ import annotations

import dataclasses
import json
import pathlib
import typing

from lab.errors import LabError
from lab.faults.history import History
from lab.faults.snapshot import Snapshot


@dataclasses.dataclass
class Record:
    history: History
    snapshots: list[Snapshot] = dataclasses.field(default_factory=list)


def save(record: Record, path: pathlib.Path) -> None:
    path.write_text(json.dumps(dataclasses.asdict(record), indent=1))


def load(path: pathlib.Path) -> Record:
    try:
        data = json.loads(path.read_bytes())
        record = Record(
            _build(History, data['history']),
            [_build(Snapshot, each) for each in data['snapshots']],
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LabError(f'{path} is not a record: {error}') from None
    if len(record.snapshots) < (2 if record.history.rolling else 1):
        raise LabError(f'{path} is the record of a run that did not end.')
    return record


def _build(cls: type, data: dict[str, typing.Any]) -> typing.Any:
    """Make a dataclass whose list fields hold text or flat dataclasses."""
    hints = typing.get_type_hints(cls)
    fields = dict(data)
    for name, value in data.items():
        if isinstance(value, list):
            [item] = typing.get_args(hints[name])
            fields[name] = [
                each if item is str else item(**each) for each in value
            ]
    return cls(**fields)
