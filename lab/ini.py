"""Settings as oslo.config files."""

from __future__ import annotations

import configparser
import pathlib

from lab.spec import Settings


def write(path: pathlib.Path, *layers: Settings) -> None:
    """Write the layers as one file; a later one overrides an earlier."""
    # To oslo.config, [DEFAULT] is a section like any other.
    parser = configparser.RawConfigParser(default_section='')
    for layer in layers:
        parser.read_dict(layer)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open('w') as file:
        parser.write(file)


def read(path: pathlib.Path, section: str, option: str) -> str | None:
    # Not strict: oslo.config allows an option to be repeated.
    parser = configparser.RawConfigParser(default_section='', strict=False)
    parser.read(path)
    return parser.get(section, option, fallback=None)
