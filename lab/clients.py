"""An administrator's clients for the lab's HTTP APIs."""

from __future__ import annotations

from keystoneauth1 import adapter
from keystoneauth1 import session as ks_session
from keystoneauth1 import token_endpoint
from keystoneauth1.identity import v3
import requests

from lab import support_config
from lab.site import Site

# Service type: the lab's service, the path of its API, a microversion.
_APIS = {
    'identity': ('keystone', '/v3', None),
    'image': ('glance', '', None),
    'network': ('neutron', '', None),
    'placement': ('placement', '', '1.39'),
    'compute': ('api', '/v2.1', '2.95'),
}


def session(site: Site) -> ks_session.Session:
    if support_config.has_keystone(site):
        auth = v3.Password(**support_config.credentials(site, 'admin'))
    else:
        auth = token_endpoint.Token(site.url('placement'), 'admin')
    http = requests.Session()
    # A proxy in the environment would take the traffic off loopback.
    http.trust_env = False
    http.mount('http://', requests.adapters.HTTPAdapter(pool_maxsize=256))
    return ks_session.Session(auth=auth, session=http, timeout=300)


def client(
    site: Site, admin: ks_session.Session, service_type: str
) -> adapter.Adapter:
    service, path, microversion = _APIS[service_type]
    return adapter.Adapter(
        admin,
        service_type=service_type,
        endpoint_override=site.url(service) + path,
        default_microversion=microversion,
    )
