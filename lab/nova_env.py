"""The Python environment from which a lab runs Nova and placement."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import pathlib

from lab.errors import LabError

_PACKAGES = (
    # For placement, whatever serves the API.
    'gunicorn',
    'nova',
    'nova-saferaces',
    'openstack-placement',
    'psutil',
    'PyMySQL',
)
_FIRST_WITH_WSGI_MODULE = 30
_FIRST_WITH_THREADS = 34


@dataclasses.dataclass(frozen=True)
class NovaEnv:
    prefix: pathlib.Path

    def check(self, api_server: str, concurrency: str) -> None:
        needed = dict.fromkeys([*_PACKAGES, api_server])
        if missing := [name for name in needed if not self.version(name)]:
            raise LabError(
                f'{self.prefix} is not a virtual environment with: '
                f'{", ".join(missing)}.'
            )
        if concurrency == 'threads' and not self.has_threads:
            raise LabError(
                f'The lab runs Nova {self.version("nova")} under eventlet '
                'only; ask for that concurrency.'
            )

    def version(self, package: str) -> str:
        """Empty if the package is not installed."""
        path = list(map(str, self.prefix.glob('lib/python*/site-packages')))
        found = importlib.metadata.distributions(name=package, path=path)
        return next((each.version for each in found), '')

    def program(self, name: str) -> str:
        return str(self.prefix / 'bin' / name)

    @property
    def paste_config(self) -> pathlib.Path:
        return self.prefix / 'etc/nova/api-paste.ini'

    @property
    def api_application(self) -> str:
        if self._release < _FIRST_WITH_WSGI_MODULE:
            return 'nova.api.openstack.compute.wsgi:init_application()'
        return 'nova.wsgi.osapi_compute:application'

    @property
    def has_threads(self) -> bool:
        """Whether the lab can run its services without eventlet."""
        return self._release >= _FIRST_WITH_THREADS

    @property
    def _release(self) -> int:
        return int(self.version('nova').partition('.')[0])
