"""A thin client for the public APIs that the probes use."""

from __future__ import annotations

from collections.abc import Collection
import dataclasses
from typing import Any, Dict

from keystoneauth1 import access
from keystoneauth1 import adapter
from keystoneauth1 import exceptions as ks_exceptions
from keystoneauth1 import identity
from keystoneauth1 import session as ks_session
from openstack import config as sdk_config
from openstack.config import cloud_region

from nova_saferaces.probes import errors

# The first to let a boot name its host and still pass through the filters.
COMPUTE_MICROVERSION = '2.74'
PLACEMENT_MICROVERSION = '1.36'
REQUEST_TIMEOUT = 180
# Above the size of the largest burst.
POOL_SIZE = 200

Json = Dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Reply:
    status: int
    body: Any

    @property
    def message(self) -> str:
        """The explanation in an error body of Nova, keystone or placement."""
        faults = self.body.values() if isinstance(self.body, dict) else []
        for fault in faults:
            if fault and isinstance(fault, list):
                fault = fault[0]
            if isinstance(fault, dict):
                text = fault.get('message') or fault.get('detail') or ''
                return ' '.join(str(text).split())
        return ''


class Service:
    """One API. An unexpected reply, or none, raises ``CannotTell``."""

    def __init__(self, endpoint: adapter.Adapter) -> None:
        self._endpoint = endpoint

    def request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: Json | None = None,
        allow: Collection[int] = (),
    ) -> Reply:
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
        try:
            reply = Reply(response.status_code, response.json())
        except ValueError:
            reply = Reply(response.status_code, None)
        if reply.status >= 400 and reply.status not in allow:
            raise errors.CannotTell(
                f'{name} answered {method} {path} with {reply.status} '
                f'{reply.message}'.strip()
            )
        return reply

    def get(self, path: str, **query: object) -> Json:
        return self.request('GET', path, query=query).body

    def post(self, path: str, body: Json) -> Json:
        return self.request('POST', path, body).body

    def put(self, path: str, body: Json | None = None) -> None:
        self.request('PUT', path, body)

    def delete(self, path: str) -> None:
        self.request('DELETE', path, allow=[404])


class Cloud:
    """The APIs of one region, as one user in one project."""

    def __init__(
        self, region: cloud_region.CloudRegion, auth: _Rescoped | None = None
    ) -> None:
        self._region = region
        self._session = region.get_session()
        self._auth = auth or self._session.auth
        self.name = region.name
        try:
            self.access = self._auth.get_access(self._session)
        except ks_exceptions.ClientException as error:
            raise errors.CannotTell(
                f'cannot log in to cloud {self.name}: '
                f'{errors.first_line(error)}'
            ) from error
        self.compute = self._service(
            'compute', default_microversion=COMPUTE_MICROVERSION
        )
        self.placement = self._service(
            'placement', default_microversion=PLACEMENT_MICROVERSION
        )
        self.identity = self._service('identity', version='3')
        self.image = self._service('image', version='2')

    def in_project(self, project_id: str) -> Cloud:
        """The same user, in another project."""
        return Cloud(self._region, _Rescoped(self._auth, project_id))

    def _service(self, kind: str, **versions: Any) -> Service:
        return Service(
            adapter.Adapter(
                self._session,
                auth=self._auth,
                service_type=kind,
                interface=self._region.get_interface(kind) or 'public',
                region_name=self._region.get_region_name(kind) or None,
                endpoint_override=self._region.get_endpoint(kind),
                **versions,
            )
        )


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
