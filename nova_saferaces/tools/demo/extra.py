"""Whether the packages of the demo extra are installed."""

from __future__ import annotations

from importlib import metadata

from packaging import requirements


def missing() -> list[str]:
    """The extra's requirements that this environment does not meet."""
    unmet = []
    for line in metadata.requires('nova-saferaces') or []:
        wanted = requirements.Requirement(line)
        if not wanted.marker or not wanted.marker.evaluate({'extra': 'demo'}):
            continue
        try:
            version = metadata.version(wanted.name)
        except metadata.PackageNotFoundError:
            version = None
        if not version or not wanted.specifier.contains(version, True):
            unmet.append(f'{wanted.name}{wanted.specifier}')
    return unmet
