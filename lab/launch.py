"""How one Nova service is started, where that differs from the others."""

from __future__ import annotations

import dataclasses
import json
import pathlib

from lab.processes import Command
from lab.site import CHECKOUT
from lab.site import Site


@dataclasses.dataclass(frozen=True)
class Launch:
    #: In place of the lab's virtual environment of Nova.
    nova_env: str | None = None
    #: A directory into which pip has installed another release of the plugin.
    plugin: str | None = None
    #: Seconds by which its clock is ahead.
    skew: int = 0

    @classmethod
    def of(cls, site: Site, name: str) -> Launch:
        path = _path(site, name)
        return cls(**json.loads(path.read_text())) if path.exists() else cls()

    def save(self, site: Site, name: str) -> None:
        _path(site, name).write_text(json.dumps(vars(self)))

    def site_for(self, site: Site) -> Site:
        nova_env = self.nova_env or site.spec.nova_env
        spec = dataclasses.replace(site.spec, nova_env=nova_env)
        return dataclasses.replace(site, spec=spec)

    def apply(self, command: Command) -> Command:
        env = dict(command.env)
        path = [self.plugin, env.get('PYTHONPATH', str(CHECKOUT))]
        if self.skew:
            path.append(str(CHECKOUT / 'lab/startup'))
            env['LAB_CLOCK_SKEW'] = str(self.skew)
        env['PYTHONPATH'] = ':'.join(filter(None, path))
        return Command(command.argv, env)


def _path(site: Site, name: str) -> pathlib.Path:
    return site.etc / name / 'launch.json'
