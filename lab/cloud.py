"""The lab's Python API."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import pathlib
import shutil
import time
from typing import Any

from keystoneauth1 import adapter
from keystoneauth1 import session as ks_session

from lab import clients
from lab import commands
from lab import galera
from lab import haproxy
from lab import mariadb
from lab import nova_config
from lab import processes
from lab import rabbitmq
from lab import records
from lab import schemas
from lab import services
from lab import support_config
from lab.errors import LabError
from lab.launch import Launch
from lab.services import Service
from lab.site import STATE_FILE
from lab.site import SUBDIRECTORIES
from lab.site import Site
from lab.spawn_faults import SpawnFaults
from lab.spec import Settings
from lab.spec import Spec
from lab.watchdog import Watchdog

LOG = logging.getLogger(__name__)

_START_TIMEOUT = 600


class Lab:
    """One lab. All its state is in its directory, so any process can attach.

    `with Lab.create(directory, spec) as lab:` starts a lab and takes it
    down again, even if the process that owns it is killed.
    """

    cloud_name = support_config.CLOUD_NAME
    image_id = records.IMAGE_ID

    def __init__(self, site: Site) -> None:
        self.site = site
        self.spec = site.spec
        self.directory = site.directory
        self.clouds_yaml = site.etc / 'clouds.yaml'
        self.nova_conf = site.etc / 'nova.conf'
        self.services = services.of(site.spec)
        self.spawn_faults = SpawnFaults(site.directory)

    @classmethod
    def create(
        cls, directory: str | os.PathLike[str], spec: Spec | None = None
    ) -> Lab:
        """Choose ports and write the configuration; start nothing yet.

        A lab that is down in `directory` is replaced, logs and all.
        """
        spec = spec or Spec()
        spec = dataclasses.replace(
            spec, nova_env=os.path.abspath(spec.nova_env)
        )
        _check_installed(services.of(spec))
        spec.nova.check(spec.api_server, spec.concurrency)
        for given in spec.config_files:
            if not os.path.isfile(given):
                raise LabError(f'{given} is not a file.')
        path = pathlib.Path(directory).resolve()
        _clear(path)
        site = Site.create(path, spec)
        support_config.write(site)
        nova_config.write(site)
        return cls(site)

    @classmethod
    def attach(cls, directory: str | os.PathLike[str]) -> Lab:
        return cls(Site.load(pathlib.Path(directory).resolve()))

    def up(self) -> None:
        """Start a lab just created. If that fails, nothing is left running."""
        watchdog = Watchdog(self.directory)
        try:
            self._bring_up()
        except BaseException:
            self.down()
            watchdog.dismiss()
            raise
        # Not in a finally: if down() is interrupted, the watchdog takes over.
        watchdog.dismiss()

    def down(self) -> None:
        """Kill every process at once. The logs stay."""
        processes.kill_all(self.directory)

    def __enter__(self) -> Lab:
        self.up()
        self._watchdog = Watchdog(self.directory)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.down()
        self._watchdog.dismiss()

    # Services

    def names(self, *kinds: str) -> list[str]:
        """The services of these kinds, such as 'scheduler' or 'compute'."""
        return [s.name for s in self.services.values() if s.kind in kinds]

    def pids(self, name: str) -> list[int]:
        """The main process and then its workers; empty if it is down."""
        return self._tree(name).pids()

    def worker_pids(self, name: str) -> list[int]:
        return self.pids(name)[1:]

    def log_path(self, name: str) -> pathlib.Path:
        return self._tree(name).log_path

    def start(self, *names: str, wait: bool = True) -> None:
        """Start those of these services that have no process."""
        stopped = [self._service(n) for n in names if not self.pids(n)]
        computes = [s for s in stopped if s.kind == 'compute']
        for service in stopped:
            if service not in computes:
                command = commands.command(self.site, service)
                self._tree(service.name).spawn(command)
        if computes:
            launcher = f'launch-{computes[0].name}'
            self._run(launcher, commands.compute_launcher(self.site, computes))
        if wait:
            self.wait_until_ready(*names)

    def wait_until_ready(self, *names: str) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        for name in names:
            while not self.is_ready(name):
                if not self.pids(name):
                    raise self._tree(name).failure('exited')
                if time.monotonic() > deadline:
                    raise self._tree(name).failure('is still not ready')
                time.sleep(0.3)

    def is_ready(self, name: str) -> bool:
        return bool(self.pids(name)) and commands.is_ready(
            self.site, self._service(name)
        )

    def stop(self, *names: str, grace: float = 15) -> None:
        """SIGTERM, and after `grace` seconds SIGKILL."""
        processes.stop([self._tree(name) for name in names], grace)

    def kill(self, *names: str) -> None:
        """SIGKILL the main processes and their workers."""
        processes.kill([self._tree(name) for name in names])

    def restart(self, *names: str, grace: float = 15) -> None:
        self.stop(*names, grace=grace)
        self.start(*names)

    def signal(self, name: str, signum: int, workers: bool = True) -> None:
        """Signal the main process and, unless told not to, its workers."""
        pids = self.pids(name)
        processes.send(pids if workers else pids[:1], signum)

    # Configuration of Nova's services

    def config_files(self, name: str) -> list[pathlib.Path]:
        return nova_config.files(self.site, self._service(name))

    def is_protected(self, name: str) -> bool:
        """Whether the service's files turn the plugin on."""
        service = self._service(name)
        return service.kind in services.CONTROL_KINDS and (
            nova_config.is_protected(self.site, service)
        )

    def set_protected(self, *names: str, protected: bool) -> None:
        """Switch services, and restart those that this changes."""
        if self.spec.config_files:
            raise LabError("This lab's protection is set by the given files.")
        changed = [n for n in names if self.is_protected(n) != protected]
        for name in changed:
            service = self._service(name)
            nova_config.set_protected(self.site, service, protected)
        self.restart(*changed)

    def override(self, name: str, settings: Settings) -> None:
        """Replace one service's own settings, from its next start on."""
        nova_config.set_overrides(self.site, self._service(name), settings)

    def launch_with(self, name: str, **changes: Any) -> None:
        """Change fields of one service's `Launch`, from its next start on."""
        launch = Launch.of(self.site, self._service(name).name)
        dataclasses.replace(launch, **changes).save(self.site, name)

    # Addresses and clients

    def url(self, name: str) -> str:
        """Of keystone, glance, neutron, placement or api."""
        return self.site.url(name)

    def database_url(self, database: str) -> str:
        """Of nova_api, nova_cell0, nova_cell1, nova_cell2, placement..."""
        return self.site.database_url(database)

    def transport_url(self, cell: str | None = None) -> str:
        return self.site.transport_url(cell)

    def sql(
        self, database: str, statement: str, *arguments: object
    ) -> list[dict[str, Any]]:
        with mariadb.connect(self.site, database) as connection:
            cursor = connection.cursor()
            cursor.execute(statement, arguments or None)
            return list(cursor.fetchall())

    @functools.cached_property
    def session(self) -> ks_session.Session:
        """An administrator's session."""
        return clients.session(self.site)

    def client(self, service_type: str) -> adapter.Adapter:
        """For compute, placement, identity, image or network."""
        return clients.client(self.site, self.session, service_type)

    def boot(self, name: str = 'server', host: str | None = None) -> str:
        """Ask for a small server, and return its ID without waiting."""
        server = {
            'name': name,
            'imageRef': self.image_id,
            'flavorRef': 'small',
            'networks': 'none',
            **({'host': host} if host else {}),
        }
        made = self.client('compute').post('/servers', json={'server': server})
        return str(made.json()['server']['id'])

    def _service(self, name: str) -> Service:
        if name not in self.services:
            raise LabError(f'This lab has no service named {name}.')
        return self.services[name]

    def _tree(self, name: str) -> processes.Tree:
        return processes.Tree(self.directory, self._service(name).name)

    def _run(self, name: str, command: processes.Command) -> None:
        processes.Tree(self.directory, name).run(command)

    def _start_database(self) -> None:
        first, *others = self.names('mariadb')
        schemas.install(self.site, first)
        LOG.info('Starting MariaDB and RabbitMQ')
        if others:
            self.start(first)
            self.stop(first, grace=120)
            galera.copy_first_node(self.site)
        self.start(first)
        self.start(*others)
        self.start(*self.names('haproxy'))

    def _bring_up(self) -> None:
        # Whatever is started without waiting loads while the next steps run.
        self.start(*self.names('epmd'))
        self.start(*self.names('rabbitmq'), wait=False)
        if self.names('mariadb'):
            self._start_database()
            records.map_cells_and_hosts(self.site)
        support = self.names('placement', 'glance', 'neutron')
        self.start(*support, wait=False)
        if self.names('keystone'):
            LOG.info('Starting keystone')
            self._run('bootstrap', records.keystone_bootstrap(self.site))
            self.start('keystone')
            records.create_service_account(self.site, self.client('identity'))
            records.create_catalog(self.site, self.client('identity'))
        self.wait_until_ready(*self.names('rabbitmq', 'placement'))
        LOG.info('Starting Nova')
        self.start(*self.names('api', 'scheduler'), wait=False)
        self.start(*self.names('conductor'))
        self.start(*self.names('compute'), wait=False)
        self.wait_until_ready(*self.services)
        if self.names('compute'):
            records.mark_nodes_mapped(self.site)
        if self.names('glance'):
            records.create_image(self.client('image'))
        if self.names('neutron'):
            # Until it has listed networks, neutron fails to list ports.
            self.client('network').get('/v2.0/networks')
        if self.names('api'):
            records.create_flavors(self.client('compute'))


def _check_installed(wanted: dict[str, Service]) -> None:
    packages = {
        'mariadb-server': ('mariadb', mariadb.is_installed),
        'rabbitmq-server': ('rabbitmq', rabbitmq.is_installed),
        'galera-4': ('haproxy', galera.is_installed),
        'haproxy': ('haproxy', haproxy.is_installed),
    }
    kinds = {service.kind for service in wanted.values()}
    missing = [
        package
        for package, (kind, is_installed) in packages.items()
        if kind in kinds and not is_installed()
    ]
    if missing:
        raise LabError(
            'The lab needs servers that are not installed. On Debian or '
            f'Ubuntu: sudo apt-get install {" ".join(missing)}'
        )


def _clear(directory: pathlib.Path) -> None:
    if not directory.exists():
        return
    if not (directory / STATE_FILE).exists():
        if directory.is_dir() and not any(directory.iterdir()):
            return
        raise LabError(f'{directory} exists and is not a lab.')
    if any(tree.pids() for tree in processes.Tree.all_in(directory)):
        raise LabError(f'A lab is running in {directory}; take it down first.')
    for name in SUBDIRECTORIES:
        shutil.rmtree(directory / name, ignore_errors=True)
