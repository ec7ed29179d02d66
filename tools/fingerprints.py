"""Rewrites nova_saferaces/compat/fingerprints.txt.

It reads every point release of the supported Novas that pip's index has, and
runs nothing from them. Read what changed in a new release before you commit
its fingerprints: they say that the plugin is right for that code.
"""

from __future__ import annotations

import argparse
import collections
import pathlib
import re
import subprocess
import sys
import tempfile
import textwrap
import zipfile

from nova_saferaces.compat import fingerprints
from nova_saferaces.compat import releases


def pip(*arguments: str) -> str:
    command = [sys.executable, '-m', 'pip', *arguments]
    return subprocess.check_output(
        [*command, '--ignore-requires-python'], text=True
    )


def point_releases() -> list[str]:
    listed = pip('index', 'versions', 'nova').partition('versions:')[2]
    return [
        version
        for version in reversed(re.findall(r'[\w.]+', listed.splitlines()[0]))
        if releases.OLDEST_SUPPORTED
        <= int(version.partition('.')[0])
        <= releases.NEWEST_TESTED
    ]


def wheel(version: str, directory: pathlib.Path) -> pathlib.Path:
    pattern = f'nova-{version}-*.whl'
    if not any(directory.glob(pattern)):
        # To download an sdist, pip would run its setup.py.
        options = ['--no-deps', '--only-binary=:all:', f'--dest={directory}']
        pip('download', *options, f'nova=={version}')
    return next(directory.glob(pattern))


def digests(path: pathlib.Path) -> dict[str, str]:
    found = {}
    with zipfile.ZipFile(path) as archive:
        for module in {n.partition(':')[0] for n in fingerprints.WANTED}:
            stem = module.replace('.', '/')
            files = {f'{stem}.py', f'{stem}/__init__.py'}
            files.intersection_update(archive.namelist())
            source = archive.read(files.pop()) if files else b''
            for name, body in fingerprints.read(module, source).items():
                found[name] = body.digest
    return found


def render(versions: list[str], directory: pathlib.Path) -> str:
    known = collections.defaultdict(list)
    for version in versions:
        print(f'Reading Nova {version}', file=sys.stderr)
        for name, digest in digests(wheel(version, directory)).items():
            if digest not in known[name]:
                known[name].append(digest)
    if lost := [
        name for name in known if known[name] == [fingerprints.ABSENT]
    ]:
        sys.exit(f'No release defines {", ".join(lost)}')
    heading = (
        f'Written by tools/fingerprints.py from Nova {" ".join(versions)}'
    )
    lines = [f'# {line}' for line in textwrap.wrap(heading, 77)]
    lines += [' '.join([name, *known[name]]) for name in sorted(known)]
    return '\n'.join(lines) + '\n'


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        '--wheels', metavar='DIR', help='keep the downloads here for next time'
    )
    wheels = parser.parse_args().wheels
    with tempfile.TemporaryDirectory() as scratch:
        text = render(point_releases(), pathlib.Path(wheels or scratch))
    fingerprints.DATA.write_text(text)
