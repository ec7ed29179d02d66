"""The hosts' own record of each guest that they spawn or live migrate."""

from __future__ import annotations

import dataclasses
import json
import pathlib

from lab.faults.history import GuestStart

_PATH = 'run/guests.jsonl'


def append(lab_directory: pathlib.Path, start: GuestStart) -> None:
    # One short write in append mode, so hosts can share the file.
    with (lab_directory / _PATH).open('a') as file:
        file.write(json.dumps(dataclasses.asdict(start)) + '\n')


def read(lab_directory: pathlib.Path) -> list[GuestStart]:
    path = lab_directory / _PATH
    lines = path.read_text().splitlines() if path.exists() else []
    return [GuestStart(**json.loads(line)) for line in lines]
