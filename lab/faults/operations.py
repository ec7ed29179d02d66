"""Send one request to Nova, follow it to its end, and record both."""

from __future__ import annotations

import dataclasses
import time
from typing import Any, Optional, Sequence

from keystoneauth1 import adapter
from keystoneauth1 import exceptions as ks_exceptions

from lab.faults import history as hist
from lab.faults.history import Operation
from lab.faults.snapshot import Server
from lab.faults.watcher import Watcher

API_TIMEOUT = 90
DELETE_ATTEMPTS = 10
DELETE_PAUSE = 3

SETTLED = ('active', 'stopped')
GONE = (None, 'soft-delete')
Goals = Sequence[Optional[str]]

# An action's request body, and the states in which it may leave a server.
ACTIONS: dict[str, tuple[dict[str, Any], Goals]] = {
    'migrate': ({'migrate': None}, ['resized']),
    'grow': ({'resize': {'flavorRef': 'medium'}}, ['resized']),
    'shrink': ({'resize': {'flavorRef': 'small'}}, ['resized']),
    'confirm': ({'confirmResize': None}, SETTLED),
    'revert': ({'revertResize': None}, SETTLED),
    'live-migrate': (
        {'os-migrateLive': {'host': None, 'block_migration': 'auto'}},
        ['active'],
    ),
    'evacuate': ({'evacuate': {}}, ['stopped']),
    'shelve': ({'shelve': None}, ['shelved', 'shelved_offloaded']),
    'offload': ({'shelveOffload': None}, ['shelved_offloaded']),
    'unshelve': ({'unshelve': None}, ['active']),
}
RUNNING = {'active', 'stopped', 'resized'}


class Operations:
    def __init__(
        self, admin: adapter.Adapter, watcher: Watcher, history: hist.History
    ) -> None:
        self._admin = admin
        self._watcher = watcher
        self._history = history

    def boot(
        self,
        template: Operation,
        body: dict[str, Any],
        client: adapter.Adapter,
    ) -> None:
        """Boot, and record an operation for each server that comes of it."""
        self._send(template, client, 'POST', '/servers', body)
        # By name, since a request that got no answer may have made servers.
        name = body['server']['name']
        snapshot = self._watcher.after(time.time())
        made = [
            server
            for server in (snapshot.servers if snapshot else ())
            if name in (server.name, server.name.rpartition('-')[0])
        ]
        if not made:
            self._end(template, hist.REJECTED)
            self._history.operations.append(template)
        boots = [
            dataclasses.replace(template, server=s.uuid, migrations=[])
            for s in made
        ]
        self._history.operations += boots
        if template.kind == 'boot':
            self._follow(boots, ['active'])
            return
        for op in boots:
            self._delete(op, client)
        self._follow(boots, GONE)

    def act(self, kind: str, server: Server) -> None:
        op = self._begin(kind, server=server.uuid)
        if kind in ('delete', 'soft-delete'):
            # Nova would delete a server in these states only softly.
            force = kind == 'delete' and server.vm_state in (*SETTLED, *GONE)
            self._delete(op, self._admin, force)
            self._follow([op], [None] if force else GONE, server.fault_id)
            return
        body, goals = ACTIONS[kind]
        path = f'/servers/{server.uuid}/action'
        self._send(op, self._admin, 'POST', path, body)
        self._follow([op], goals, server.fault_id)
        stayed = (
            kind in ('live-migrate', 'evacuate') and op.host == server.host
        )
        if stayed and op.outcome == hist.SUCCEEDED:
            op.outcome = self._failure(op)

    def change_aggregate(
        self, kind: str, name: str, number: int, body: dict[str, Any]
    ) -> None:
        [fields] = body.values()
        op = self._begin(kind, aggregate=name, host=fields.get('host'))
        path = f'/os-aggregates/{number}/action'
        self._send(op, self._admin, 'POST', path, body)
        self._end(op, hist.SUCCEEDED if op.status == 200 else hist.REJECTED)

    def _delete(
        self, op: Operation, client: adapter.Adapter, force: bool = False
    ) -> None:
        """Ask again if the API reports a failure, as any client would."""
        path = f'/servers/{op.server}'
        for _ in range(DELETE_ATTEMPTS):
            op.status = None
            if force:
                body = {'forceDelete': None}
                self._send(op, client, 'POST', f'{path}/action', body)
            else:
                self._send(op, client, 'DELETE', path, None)
            if op.status in (202, 204, 404):
                return
            time.sleep(DELETE_PAUSE)

    def _begin(self, kind: str, **fields: Any) -> Operation:
        op = Operation(kind, time.time(), **fields)
        self._history.operations.append(op)
        return op

    def _end(self, op: Operation, outcome: str) -> None:
        op.outcome = outcome
        op.ended = time.time()

    def _failure(self, op: Operation) -> str:
        accepted = op.status is not None and op.status < 300
        return hist.FAILED if accepted else hist.REJECTED

    def _send(
        self,
        op: Operation,
        client: adapter.Adapter,
        method: str,
        path: str,
        body: dict[str, Any] | None,
    ) -> None:
        try:
            response = client.request(
                path, method, json=body, raise_exc=False, timeout=API_TIMEOUT
            )
        except ks_exceptions.ClientException as error:
            op.reason = type(error).__name__
            return
        op.status = response.status_code
        if request_id := response.headers.get('X-OpenStack-Request-Id'):
            # A new list: the servers of one request share the old one.
            op.request_ids = [*op.request_ids, request_id]
        if not response.ok:
            op.reason = response.text[:300]

    def _follow(
        self,
        operations: list[Operation],
        goals: Goals,
        old_fault: int | None = None,
    ) -> None:
        """Watch until each server is at rest, or the run ends."""
        seen: dict[str | None, object] = {}
        moment = time.time()
        while waiting := [op for op in operations if op.ended is None]:
            snapshot = self._watcher.after(moment)
            if snapshot is None:
                return
            moment = snapshot.at
            for op in waiting:
                moves = snapshot.moves_of(op.server)
                op.migrations = [m.uuid for m in moves] or op.migrations
                server = snapshot.by_uuid.get(op.server or '')
                if server and server.fault_id not in (None, old_fault):
                    op.reason = server.fault
                state = (server, moves)
                if seen.get(op.server) != state:
                    seen[op.server] = state
                    op.progressed = moment
                if op.server not in snapshot.busy:
                    self._conclude(op, server, goals)

    def _conclude(
        self, op: Operation, server: Server | None, goals: Goals
    ) -> None:
        if server and server.vm_state in RUNNING:
            op.host = server.host
        if (server.vm_state if server else None) in goals:
            self._end(op, hist.SUCCEEDED)
        else:
            self._end(op, self._failure(op))
