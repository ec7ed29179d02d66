"""A thin client for the public APIs that the probes use."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from concurrent import futures
import contextlib
import threading
from typing import Any, Dict, TypeVar

from keystoneauth1 import access
from keystoneauth1 import adapter
from keystoneauth1 import exceptions as ks_exceptions
from keystoneauth1 import identity
from keystoneauth1 import session as ks_session
from openstack import config as sdk_config
from openstack.config import cloud_region
import requests

from nova_saferaces.probes import errors

VERSIONS = {'identity': '3', 'image': '2'}
# 2.74 first let a boot name its host and still pass through the filters.
MICROVERSIONS = {'compute': '2.74', 'placement': '1.36'}
REQUEST_TIMEOUT = 180
# Above the size of the largest burst.
POOL_SIZE = 200

Json = Dict[str, Any]
Item = TypeVar('Item')
Value = TypeVar('Value')


class Service:
    """One API. An unexpected reply, or none, raises ``CannotTell``."""

    def __init__(self, cloud: Cloud, kind: str) -> None:
        self._endpoint = adapter.Adapter(
            cloud.region.get_session(),
            auth=cloud.auth,
            service_type=kind,
            interface=cloud.region.get_interface(kind) or 'public',
            region_name=cloud.region.get_region_name(kind) or None,
            endpoint_override=cloud.region.get_endpoint(kind),
            version=VERSIONS.get(kind),
            default_microversion=MICROVERSIONS.get(kind),
        )

    def request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: Json | None = None,
        allow: Collection[int] = (),
    ) -> requests.Response:
        name = self._endpoint.service_type
        try:
            response = self._endpoint.request(
                path,
                method,
                json=body,
                params=query,
                # A kept connection that the server has just closed would
                # fail a write that cannot be sent twice.
                headers={'Accept': 'application/json', 'Connection': 'close'},
                connect_retries=2 if method == 'GET' else 0,
                raise_exc=False,
            )
        except ks_exceptions.ClientException as error:
            raise errors.CannotTell(
                f'cannot reach the {name} API: {errors.first_line(error)}'
            ) from error
        if not response.ok and response.status_code not in allow:
            raise errors.CannotTell(
                f'{name} answered {method} {path} with {response.status_code} '
                f'{_explanation(response)}'.strip()
            )
        return response

    def get(self, path: str, **query: object) -> Json:
        return self.request('GET', path, query=query).json()

    def post(
        self, path: str, body: Json, allow: Collection[int] = ()
    ) -> requests.Response:
        return self.request('POST', path, body, allow=allow)

    def put(self, path: str, body: Json | None = None) -> None:
        self.request('PUT', path, body)

    def delete(self, path: str) -> None:
        self.request('DELETE', path, allow=[404])


def _explanation(response: requests.Response) -> str:
    """The text in an error body of Nova, keystone or placement."""
    with contextlib.suppress(ValueError, AttributeError):
        for fault in response.json().values():
            if fault and isinstance(fault, list):
                fault = fault[0]
            if isinstance(fault, dict):
                text = fault.get('message') or fault.get('detail') or ''
                return ' '.join(str(text).split())
    return ''


class Cloud:
    """The APIs of one region, as one user in one project."""

    def __init__(
        self, region: cloud_region.CloudRegion, auth: _Rescoped | None = None
    ) -> None:
        self.region = region
        self.auth = auth or region.get_session().auth
        try:
            self.access = self.auth.get_access(region.get_session())
        except ks_exceptions.ClientException as error:
            raise errors.CannotTell(
                f'cannot log in to cloud {region.name}: '
                f'{errors.first_line(error)}'
            ) from error
        self.compute = Service(self, 'compute')
        self.placement = Service(self, 'placement')
        self.identity = Service(self, 'identity')
        self.image = Service(self, 'image')

    def in_project(self, project_id: str) -> Cloud:
        """The same user, in another project."""
        return Cloud(self.region, _Rescoped(self.auth, project_id))


class _Rescoped(identity.BaseIdentityPlugin):
    """Trades a fresh token each time, so a long run outlives the first."""

    def __init__(
        self, parent: identity.BaseIdentityPlugin, project_id: str
    ) -> None:
        super().__init__(auth_url=parent.auth_url)
        self._parent = parent
        self._project_id = project_id

    def get_auth_ref(
        self, session: ks_session.Session, **kwargs: Any
    ) -> access.AccessInfo:
        return identity.Token(
            auth_url=self._parent.auth_url,
            token=self._parent.get_token(session),
            project_id=self._project_id,
        ).get_access(session)


def connect(name: str | None = None, clouds_yaml: str | None = None) -> Cloud:
    """Log in as clouds.yaml, or else the OS_* variables, say."""
    try:
        region = sdk_config.OpenStackConfig(
            config_files=[clouds_yaml] if clouds_yaml else None,
            load_envvars=not clouds_yaml,
        ).get_one(cloud=name)
        session = region.get_session()
    except Exception as error:
        # The loader lets through errors of YAML, keystoneauth and its own.
        raise errors.CannotTell(
            f'cannot load the cloud settings (--os-cloud or OS_* variables): '
            f'{errors.first_line(error)}'
        ) from error
    if not isinstance(session.auth, identity.BaseIdentityPlugin):
        raise errors.CannotTell('the probes need a keystone login')
    session.timeout = session.timeout or REQUEST_TIMEOUT
    for pool in session.adapters.values():
        if isinstance(pool, ks_session.TCPKeepAliveAdapter):
            pool.init_poolmanager(POOL_SIZE, POOL_SIZE)
    return Cloud(region)


def at_once(
    call: Callable[[Item], Value], items: Sequence[Item]
) -> list[Value]:
    """Call once per item, all released together; wait for every call."""
    if not items:
        return []
    start = threading.Barrier(len(items), timeout=60)

    def released(item: Item) -> Value:
        start.wait()
        return call(item)

    with futures.ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(released, items))
