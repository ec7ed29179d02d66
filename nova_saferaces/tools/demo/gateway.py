"""The in-process cloud's public endpoint, on loopback.

Nova and placement are the real applications. Keystone and glance are
stand-ins that know just what the probes ask of them.
"""

from __future__ import annotations

from collections.abc import Callable
import dataclasses
import secrets
import socketserver
import threading
from typing import Any
import uuid
from wsgiref import simple_server

import fixtures
import webob
import webob.dec

USER = 'admin'
ROLES = ['admin', 'member', 'reader']
DOMAIN = {'id': 'default', 'name': 'Default'}
PATHS = {
    'compute': '/compute/v2.1',
    'identity': '/identity/v3',
    'image': '/image/v2',
    'placement': '/placement',
}


@dataclasses.dataclass(eq=False)
class Gateway(fixtures.Fixture):
    compute: Callable[..., Any]
    placement: Callable[..., Any]
    image: dict[str, Any]

    def _setUp(self) -> None:
        self.password = secrets.token_hex()
        self.admin_project = uuid.uuid4().hex
        # Names by ID.
        self.projects = {self.admin_project: USER}
        # Project IDs by token.
        self.tokens: dict[str, str] = {}
        self._granted = {self.admin_project}
        server = simple_server.make_server(
            '127.0.0.1', 0, webob.dec.wsgify(self._route), _Server, _Handler
        )
        self.url = f'http://127.0.0.1:{server.server_port}'
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)

    def settings(self) -> dict[str, Any]:
        """An entry for clouds.yaml."""
        return {
            'auth': {
                'auth_url': self.url + PATHS['identity'],
                'username': USER,
                'password': self.password,
                'user_domain_id': DOMAIN['id'],
                'project_id': self.admin_project,
            }
        }

    def _route(self, request: webob.Request) -> Callable[..., object]:
        path = request.path_info.rstrip('/')
        if path == PATHS['identity']:
            link = {'rel': 'self', 'href': self.url + path}
            version = {'id': 'v3.14', 'status': 'stable', 'links': [link]}
            return webob.Response(json={'version': version})
        if path == PATHS['identity'] + '/auth/tokens':
            return self._log_in(request.json['auth'])
        project = self.tokens.get(request.headers.get('X-Auth-Token'))
        if project not in self.projects:
            return _error(401, 'The token is not valid.')
        service = request.path_info_pop()
        if service == 'compute':
            request.headers['X-Auth-User'] = USER
            request.headers['X-Auth-Project-Id'] = project
            request.headers['X-Roles'] = ','.join(ROLES)
            return self.compute
        if service == 'placement':
            request.headers['X-Auth-Token'] = USER
            return self.placement
        if path == PATHS['image'] + '/images':
            return webob.Response(json={'images': [self.image]})
        if path.startswith(PATHS['identity'] + '/projects'):
            return self._projects(request)
        return _error(404, 'There is no such resource.')

    def _log_in(self, auth: dict[str, Any]) -> webob.Response:
        proof = auth['identity']
        if 'token' in proof:
            known = proof['token']['id'] in self.tokens
        else:
            known = proof['password']['user']['password'] == self.password
        project = auth['scope']['project']['id']
        if not known or project not in self._granted:
            return _error(401, 'The credentials are not valid.')
        token = secrets.token_hex()
        self.tokens[token] = project
        catalog = [
            {
                'type': kind,
                'endpoints': [{'interface': 'public', 'url': self.url + path}],
            }
            for kind, path in PATHS.items()
        ]
        body = {
            'expires_at': '2999-01-01T00:00:00Z',
            'methods': proof['methods'],
            'user': {'id': USER, 'name': USER, 'domain': DOMAIN},
            'project': {'id': project, 'domain': DOMAIN},
            'roles': [{'id': role, 'name': role} for role in ROLES],
            'catalog': catalog,
        }
        response = webob.Response(status=201, json={'token': body})
        response.headers['X-Subject-Token'] = token
        return response

    def _projects(self, request: webob.Request) -> webob.Response:
        if request.method == 'POST':
            project = uuid.uuid4().hex
            self.projects[project] = request.json['project']['name']
            return webob.Response(json={'project': {'id': project}})
        if request.method == 'GET':
            listed = [{'id': i, 'name': n} for i, n in self.projects.items()]
            return webob.Response(json={'projects': listed})
        _version, _projects, project, *_ = request.path_info.split('/')[1:]
        if request.method == 'PUT':
            self._granted.add(project)
        else:
            self.projects.pop(project, None)
        return webob.Response(status=204)


def _error(status: int, message: str) -> webob.Response:
    return webob.Response(status=status, json={'error': {'message': message}})


class _Server(socketserver.ThreadingMixIn, simple_server.WSGIServer):
    daemon_threads = True
    request_queue_size = 128


class _Handler(simple_server.WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        """Keep requests off the terminal; Nova logs them itself."""
