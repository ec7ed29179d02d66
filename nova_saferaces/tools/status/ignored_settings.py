"""Finds settings that were meant for the plugin and that Nova ignores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
import difflib
import pathlib
import re
from typing import NamedTuple, Tuple
import unicodedata

from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces.tools.status import report

_OPTIONS = {'driver', *(option.name for option in conf.OPTIONS)}
# Nova and its libraries have, or had, options of these names.
_ONLY_OURS = _OPTIONS - {'driver', 'host_manager', 'scheduler_driver'}
_SWALLOWED = re.compile(r'\n(config_source|\[saferaces\]|\w+(?=\s*[=:]))')

Finding = Tuple[str, str]


class _Setting(NamedTuple):
    path: pathlib.Path
    section: str
    key: str
    value: str


def find(config: cfg.ConfigOpts) -> list[Finding]:
    """(state, text) for each near miss. Quotes no value but the sources."""
    files = {path: _parse(path) for path in _files_read(config)}
    settings = [
        _Setting(path, section, key, value)
        for path, sections in files.items()
        for section, options in sections.items()
        for key, values in options.items()
        for value in values
    ]
    sections = [(path, name) for path in files for name in files[path]]
    found = [
        *(f for path, name in sections for f in _in_section(path, name)),
        *(f for setting in settings for f in _in_setting(setting)),
        *_in_sources(config, settings, sections),
        *_in_unread_files(config),
    ]
    return list(dict.fromkeys(found))


def _in_section(path: pathlib.Path, section: str) -> Iterator[Finding]:
    where = f'{path}: [{_shown(section)}]'
    if section != conf.NAME and section.lower() == conf.NAME:
        yield (
            report.WARNING,
            f'{where} is in the wrong case; Nova reads it, but tools that '
            f'edit the file do not: write [saferaces]',
        )
    elif section != conf.NAME and _resembles(section, conf.NAME):
        yield report.PROBLEM, f'{where} is ignored: write [saferaces]'


def _in_setting(setting: _Setting) -> Iterator[Finding]:
    path, section, key, value = setting
    where = f'{path}: [{_shown(section)}] {_shown(key)}'
    is_ours = section.lower() == conf.NAME
    for name in _SWALLOWED.findall(value):
        if name in ('config_source', '[saferaces]') or (
            is_ours and name in _OPTIONS
        ):
            yield (
                report.PROBLEM,
                f'{where} takes the indented line with {name} as part of its '
                f'value: remove the indent',
            )
    if _resembles(key, 'config_source') and conf.NAME in value.lower():
        if (section, key) != ('DEFAULT', 'config_source'):
            yield (
                report.PROBLEM,
                f'{where} is ignored: write exactly config_source, in '
                f'[DEFAULT]',
            )
    elif is_ours and key not in _OPTIONS:
        guess = difflib.get_close_matches(key.lower(), sorted(_OPTIONS), 1)
        hint = f': did you mean {guess[0]}?' if guess else ''
        yield report.PROBLEM, f'{where} is not an option{hint}'
    elif not _resembles(section, conf.NAME) and (
        key in _ONLY_OURS
        or (section, key, value) == ('DEFAULT', 'driver', conf.NAME)
    ):
        yield report.PROBLEM, f'{where} is ignored: move it to [saferaces]'


def _in_sources(
    config: cfg.ConfigOpts,
    settings: Iterable[_Setting],
    sections: Iterable[tuple[pathlib.Path, str]],
) -> Iterator[Finding]:
    lines = [
        s
        for s in settings
        if (s.section, s.key) == ('DEFAULT', 'config_source')
    ]
    # The services' own check covers a wrong driver.
    if conf.is_enabled(config) or conf.NAME in config.config_source:
        yield from _dropped_sources(config, lines)
        return
    meant = [s for s in lines if conf.NAME in s.value.lower()]
    close = [s for s in config.config_source if _resembles(s, conf.NAME)]
    if close:
        text = (
            f"config_source lists '{_shown(close[0])}': write saferaces, "
            f'with nothing else on the line but other sources'
        )
    elif meant and meant[-1] is not lines[-1]:
        text = (
            f'{lines[-1].path}: config_source replaces the earlier one in '
            f'{meant[-1].path}: list saferaces in the last'
        )
    elif meant or any(_resembles(name, conf.NAME) for _, name in sections):
        text = (
            '[saferaces] has no effect, because [DEFAULT] config_source does '
            'not list saferaces'
        )
    else:
        return
    yield report.PROBLEM, text


def _dropped_sources(
    config: cfg.ConfigOpts, lines: Iterable[_Setting]
) -> Iterator[Finding]:
    for line in lines:
        for source in map(str.strip, line.value.split('\n')[0].split(',')):
            if source and source not in config.config_source:
                yield (
                    report.WARNING,
                    f"{line.path}: the source '{_shown(source)}' is dropped "
                    f'by a later config_source: list all sources in the last',
                )


def _in_unread_files(config: cfg.ConfigOpts) -> Iterator[Finding]:
    if conf.is_enabled(config):
        return  # The plugin is on, so such files are most likely backups.
    for directory in config.config_dirs:
        for path in sorted(pathlib.Path(directory).iterdir()):
            try:
                mentions_us = b'saferaces' in path.read_bytes().lower()
            except OSError:
                continue
            if mentions_us and not _is_read(path):
                yield (
                    report.PROBLEM,
                    f'{path} is ignored: in a --config-dir, Nova reads only '
                    f'*.conf',
                )


def _resembles(text: str, name: str) -> bool:
    plain = unicodedata.normalize('NFKC', text).strip().lower()
    return (
        name in plain
        or difflib.SequenceMatcher(None, plain, name).ratio() >= 0.8
    )


def _shown(text: str) -> str:
    """With invisible characters and look-alikes spelt out."""
    return ascii(text.partition('\n')[0])[1:-1]


def _is_read(path: pathlib.Path) -> bool:
    return path.suffix == '.conf' and not path.name.startswith('.')


def _files_read(config: cfg.ConfigOpts) -> list[pathlib.Path]:
    paths = [pathlib.Path(name).expanduser() for name in config.config_file]
    for directory in config.config_dirs:
        paths += sorted(filter(_is_read, pathlib.Path(directory).iterdir()))
    return paths


def _parse(path: pathlib.Path) -> dict[str, dict[str, list[str]]]:
    sections: dict[str, dict[str, list[str]]] = {}
    cfg.ConfigParser(str(path), sections).parse()
    return sections
