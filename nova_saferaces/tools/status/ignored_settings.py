"""Finds settings that were meant for the plugin and that Nova ignores."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
import difflib
import itertools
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
_SOURCES = ('DEFAULT', 'config_source')
_SWALLOWED = re.compile(r'\n(config_source|\[saferaces\]|\w+(?=\s*[=:]))')

Finding = Tuple[str, str]


class _Setting(NamedTuple):
    path: pathlib.Path
    section: str
    key: str
    value: str


def find(config: cfg.ConfigOpts) -> list[Finding]:
    """(state, text) for each near miss. Quotes no value but the sources."""
    paths = [pathlib.Path(name).expanduser() for name in config.config_file]
    paths += filter(_is_read, _in_directories(config))
    files = {path: _parse(path) for path in paths}
    settings = [
        _Setting(path, section, key, value)
        for path, sections in files.items()
        for section, options in sections.items()
        for key, values in options.items()
        for value in values
    ]
    near = [(p, s) for p in files for s in files[p] if _resembles(s)]
    found = [_in_section(p, name) for p, name in near if name != conf.NAME]
    found += [(report.PROBLEM, t) for s in settings for t in _in_setting(s)]
    lines = [s for s in settings if (s.section, s.key) == _SOURCES]
    # The services' own check covers a wrong driver.
    if conf.is_enabled(config) or conf.NAME in config.config_source:
        found += [(report.WARNING, t) for t in _dropped_sources(config, lines)]
    elif why := _why_unlisted(config, lines, bool(near)):
        found.append((report.PROBLEM, why))
    # With the plugin on, unread files are most likely backups.
    if not conf.is_enabled(config):
        found += [(report.PROBLEM, t) for t in _in_unread_files(config)]
    return list(dict.fromkeys(found))


def _in_section(path: pathlib.Path, section: str) -> Finding:
    """For a section whose name is close to the plugin's."""
    where = f'{path}: [{_shown(section)}]'
    if section.lower() != conf.NAME:
        return report.PROBLEM, f'{where} is ignored: write [saferaces]'
    return report.WARNING, (
        f'{where} is in the wrong case; Nova reads it, but tools that edit '
        f'the file do not: write [saferaces]'
    )


def _in_setting(setting: _Setting) -> Iterator[str]:
    path, section, key, value = setting
    where = f'{path}: [{_shown(section)}] {_shown(key)}'
    is_ours = section.lower() == conf.NAME
    for name in _SWALLOWED.findall(value):
        if name in ('config_source', '[saferaces]') or (
            is_ours and name in _OPTIONS
        ):
            yield (
                f'{where} takes the indented line with {name} as part of its '
                f'value: remove the indent'
            )
    if _resembles(key, 'config_source') and conf.NAME in value.lower():
        if (section, key) != _SOURCES:
            hint = 'write exactly config_source, in [DEFAULT]'
            yield f'{where} is ignored: {hint}'
    elif is_ours and key not in _OPTIONS:
        guess = difflib.get_close_matches(key.lower(), sorted(_OPTIONS), 1)
        hint = f': did you mean {guess[0]}?' if guess else ''
        yield f'{where} is not an option{hint}'
    elif not _resembles(section) and (
        key in _ONLY_OURS
        or (section, key, value) == ('DEFAULT', 'driver', conf.NAME)
    ):
        yield f'{where} is ignored: move it to [saferaces]'


def _why_unlisted(
    config: cfg.ConfigOpts, lines: list[_Setting], has_section: bool
) -> str | None:
    """Why config_source lacks the plugin, if it seems meant to have it."""
    meant = [s for s in lines if conf.NAME in s.value.lower()]
    if close := [s for s in config.config_source if _resembles(s)]:
        return (
            f"config_source lists '{_shown(close[0])}': write saferaces, "
            f'with nothing else on the line but other sources'
        )
    if meant and meant[-1] is not lines[-1]:
        return (
            f'{lines[-1].path}: config_source replaces the earlier one in '
            f'{meant[-1].path}: list saferaces in the last'
        )
    if meant or has_section:
        return (
            '[saferaces] has no effect, because [DEFAULT] config_source does '
            'not list saferaces'
        )
    return None


def _dropped_sources(
    config: cfg.ConfigOpts, lines: list[_Setting]
) -> Iterator[str]:
    for line in lines:
        for source in map(str.strip, line.value.split('\n')[0].split(',')):
            if source and source not in config.config_source:
                yield (
                    f"{line.path}: the source '{_shown(source)}' is dropped "
                    f'by a later config_source: list all sources in the last'
                )


def _in_unread_files(config: cfg.ConfigOpts) -> Iterator[str]:
    rule = 'in a --config-dir, Nova reads only *.conf'
    for path in itertools.filterfalse(_is_read, _in_directories(config)):
        with contextlib.suppress(OSError):
            if b'saferaces' in path.read_bytes().lower():
                yield f'{path} is ignored: {rule}'


def _resembles(text: str, name: str = conf.NAME) -> bool:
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


def _in_directories(config: cfg.ConfigOpts) -> Iterator[pathlib.Path]:
    for directory in config.config_dirs:
        yield from sorted(pathlib.Path(directory).iterdir())


def _parse(path: pathlib.Path) -> dict[str, dict[str, list[str]]]:
    sections: dict[str, dict[str, list[str]]] = {}
    cfg.ConfigParser(str(path), sections).parse()
    return sections
