"""What a probe works with. Whatever it makes here is removed afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
import functools
import math
from urllib import parse

from nova_saferaces.probes import cleanup
from nova_saferaces.probes import cloud as cloud_api
from nova_saferaces.probes import errors
from nova_saferaces.probes import hosts as hosts_api
from nova_saferaces.probes import tenant as tenant_api

DEFAULT_TIMEOUT = 300
DEFAULT_PLACEMENT_LIMIT = 1000
FIRST_HOSTS_TRIED = 2

LEAST_RAM_MB = 256
NOT_BOOTABLE = ('aki', 'ari')


class Environment:
    """One run's hosts, image and temporary things. Building it only reads."""

    def __init__(
        self,
        cloud: cloud_api.Cloud,
        hosts: Sequence[str] = (),
        image: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        placement_limit: int = DEFAULT_PLACEMENT_LIMIT,
        progress: Callable[[str], None] = lambda line: None,
    ) -> None:
        self.cloud = cloud
        self.hosts = hosts_api.choose(cloud, hosts)
        self.image = _find_image(cloud, image) if image else _smallest(cloud)
        self.small = _least_size(self.image)
        self.placement_limit = placement_limit
        self.progress = progress
        self.cleanup = cleanup.Cleanup()
        self._timeout = timeout
        self._traits: dict[frozenset[hosts_api.Host], str] = {}
        self._controls_passed: set[str] = set()
        self._working: list[hosts_api.Host] | None = None

    @functools.cached_property
    def tenant(self) -> tenant_api.Tenant:
        """The project that the probes share."""
        return self.new_tenant()

    def new_tenant(self, quota: int | None = None) -> tenant_api.Tenant:
        return tenant_api.Tenant(
            self.cloud, self.cleanup, self.image['id'], self._timeout, quota
        )

    @property
    def working_hosts(self) -> list[hosts_api.Host]:
        """The hosts that build a server when asked, with nothing racing."""
        if self._working is None:
            # Stays so if the control is cut short: it is never repeated.
            self._working = []
            self.progress('control: one server on each host')
            with self.cleanup.scope():
                self._working = self._find_working_hosts()
        return self._working

    def control_once(self, name: str, control: Callable[[], None]) -> None:
        """Run a control that probes share, unless it has already passed."""
        if name not in self._controls_passed:
            with self.cleanup.scope():
                control()
            self._controls_passed.add(name)

    def flavor(
        self,
        hosts: Sequence[hosts_api.Host] | None,
        size: hosts_api.Resources | None = None,
        keys: Iterable[str] = (),
    ) -> str:
        """A private flavor for these hosts only, needing aggregate keys."""
        size = size or self.small
        specs = {f'aggregate_instance_extra_specs:{k}': 'true' for k in keys}
        if hosts is not None:
            specs[f'trait:{self._trait_on(hosts)}'] = 'required'
        name = self.cleanup.new_name()
        path = f'/flavors/{name}'
        compute = self.cloud.compute
        self.cleanup.will_make(f'flavor {name}', lambda: compute.delete(path))
        flavor = {
            'id': name,
            'name': name,
            'vcpus': size['VCPU'],
            'ram': size['MEMORY_MB'],
            'disk': size['DISK_GB'],
            'os-flavor-access:is_public': False,
        }
        compute.post('/flavors', {'flavor': flavor})
        compute.post(f'{path}/os-extra_specs', {'extra_specs': specs})
        return name

    def aggregate(self, as_zone: bool = False) -> hosts_api.Aggregate:
        name = self.cleanup.new_name()
        compute = self.cloud.compute

        def delete() -> None:
            for each in compute.get('/os-aggregates')['aggregates']:
                if each['name'] == name:
                    hosts_api.Aggregate(self.cloud, each).delete(each['hosts'])

        self.cleanup.will_make(f'aggregate {name}', delete)
        body = {'name': name, 'availability_zone': name if as_zone else None}
        created = compute.post('/os-aggregates', {'aggregate': body}).json()
        return hosts_api.Aggregate(self.cloud, created['aggregate'])

    def hosts_in_zones(self, prefix: str = '') -> set[str]:
        """The members of zones whose aggregate's name has this prefix."""
        return {
            name
            for each in self.cloud.compute.get('/os-aggregates')['aggregates']
            if each['availability_zone'] and each['name'].startswith(prefix)
            for name in each['hosts']
        }

    def disable(self, host: hosts_api.Host) -> None:
        """Keep new servers off a host until the scope ends."""
        path = f'/os-services/{host.service_id}'
        reason = self.cleanup.new_name()

        def state() -> tuple[str, str | None]:
            service = self.cloud.compute.get(
                '/os-services', host=host.name, binary='nova-compute'
            )['services'][0]
            return service['status'], service['disabled_reason']

        def enable() -> None:
            if host.name in self.hosts_in_zones(self.cleanup.prefix):
                raise errors.CannotTell('it is still in a temporary zone')
            # An operator who has disabled it since has the last word.
            if state() == ('disabled', reason):
                self.cloud.compute.put(path, {'status': 'enabled'})

        if state()[0] != 'enabled':
            raise errors.CannotTell(f'{host.name} has just been disabled')
        self.cleanup.will_make(f'disabled service on {host.name}', enable)
        self.cloud.compute.put(
            path, {'status': 'disabled', 'disabled_reason': reason}
        )

    def _find_working_hosts(self) -> list[hosts_api.Host]:
        """Nova ranks a host last after a failed build, so start with one."""
        flavor = self.flavor(self.hosts)
        for tried, host in enumerate(self.hosts[:FIRST_HOSTS_TRIED], 1):
            if self._that_build([host], flavor):
                return [host, *self._that_build(self.hosts[tried:], flavor)]
        return []

    def _that_build(
        self, hosts: Sequence[hosts_api.Host], flavor: str
    ) -> list[hosts_api.Host]:
        servers = self.tenant.boot(
            *(tenant_api.Boot(flavor, host) for host in hosts), may_abort=True
        )
        for host, server in zip(hosts, servers):
            if not server.active:
                self.progress(f'leaving out {host.name}: {server.fault}')
        return [host for host, server in zip(hosts, servers) if server.active]

    def _trait_on(self, hosts: Sequence[hosts_api.Host]) -> str:
        """A trait on just these hosts. Unlike a zone, no tenant feels it."""
        members = frozenset(hosts)
        if members in self._traits:
            return self._traits[members]
        trait = f'CUSTOM_{self.cleanup.new_name()}'.upper().replace('-', '_')

        def remove() -> None:
            for host in members:
                hosts_api.retag(
                    self.cloud, host.provider, 'traits', trait, False
                )
            self.cloud.placement.delete(f'/traits/{trait}')

        self.cleanup.will_make(f'trait {trait}', remove, whole_run=True)
        self.cloud.placement.put(f'/traits/{trait}')
        for host in members:
            hosts_api.retag(self.cloud, host.provider, 'traits', trait, True)
        self._traits[members] = trait
        return trait


def _least_size(image: cloud_api.Json) -> hosts_api.Resources:
    size = int(image.get('virtual_size') or image.get('size') or 0)
    return {
        'VCPU': 1,
        'MEMORY_MB': max(LEAST_RAM_MB, image.get('min_ram') or 0),
        'DISK_GB': max(1, image.get('min_disk') or 0, math.ceil(size / 2**30)),
    }


def _find_image(cloud: cloud_api.Cloud, wanted: str) -> cloud_api.Json:
    """The image of this name or ID."""
    # Without eq:, glance takes what precedes a colon for an operator.
    listed = cloud.image.get('/images', name=f'eq:{wanted}', status='active')
    named = [image for image in listed['images'] if image['name'] == wanted]
    if len(named) > 1:
        raise errors.CannotTell(f'several images are named {wanted}')
    if named:
        return named[0]
    path = f'/images/{parse.quote(wanted, safe="")}'
    reply = cloud.image.request('GET', path, allow=[404])
    if reply.status_code != 200 or reply.json().get('status') != 'active':
        raise errors.CannotTell(f'there is no active image {wanted}')
    return reply.json()


def _smallest(cloud: cloud_api.Cloud) -> cloud_api.Json:
    # Public only: an administrator also sees every tenant's own images.
    listed = cloud.image.get(
        '/images', visibility='public', status='active', sort='size:asc'
    )['images']
    for image in listed:
        if image['size'] and image['disk_format'] not in NOT_BOOTABLE:
            return image
    raise errors.CannotTell('there is no public image; name one with --image')
