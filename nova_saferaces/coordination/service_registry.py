"""How a service makes known that it is protected.

Schedulers and conductors add to their answer to Nova's own ping. That needs
no API database, and a stock service answers it too, so none is mistaken for
another. The API serves no RPC: it keeps renewing a row among the leases.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
import contextlib
from importlib import metadata
import json
import os
from typing import Any
import uuid

from nova import baserpc
from nova.db.api import api as api_db
from nova.manager import Manager
from oslo_config import cfg
import sqlalchemy as sa

from nova_saferaces import conf
from nova_saferaces import mode
from nova_saferaces import threads
from nova_saferaces.compat import releases
from nova_saferaces.db import engine
from nova_saferaces.db.tables import LEASES

CONF = cfg.CONF

#: The argument of the ping, and the key that a protected service adds.
QUESTION = 'saferaces'
#: As the argument, also asks what the worker is working on.
WORK = 'saferaces-work'
API_PREFIX = 'api:'
#: Seconds between renewals.
API_BEAT = 10

# The servers of each operation that this worker is running.
# None for one that Nova's own code runs, in shadow mode.
_work: dict[object, Collection[str] | None] = {}


def _introduce(service: str) -> dict[str, object]:
    switches = conf.switches_of(service)
    return {
        'host': CONF.host,
        'worker': uuid.uuid4().hex,
        'version': metadata.version('nova-saferaces'),
        'on': [name for name in switches if conf.is_on(name)],
        'off': [name for name in switches if not conf.is_on(name)],
    }


def _in_this_mode(introduction: dict[str, Any]) -> dict[str, Any]:
    if not mode.is_shadow():
        return introduction
    # A release that knows no modes then takes it for unprotected.
    off = [*introduction['on'], *introduction['off']]
    return {**introduction, 'mode': conf.SHADOW, 'on': [], 'off': off}


class _ProtectedName(str):
    """Carries our answer, as Nova gives its ping endpoint only this name."""

    introduction: dict[str, object]
    workers: int


def ping(
    stock: Callable[..., dict[str, object]],
    endpoint: baserpc.BaseRPCAPI,
    context: object,
    arg: object,
) -> dict[str, object]:
    answer = stock(endpoint, context, arg)
    name = endpoint.service_name
    if isinstance(name, _ProtectedName) and arg == QUESTION:
        answer[QUESTION] = _in_this_mode(name.introduction)
    elif isinstance(name, _ProtectedName) and arg == WORK:
        work = _work.copy().values()
        # Recovery ends nothing while a conductor answers as a stock one.
        if not mode.is_shadow() and None not in work:
            answer[QUESTION] = {
                'worker': name.introduction['worker'],
                'workers': name.workers,
                'working_on': [uuid for some in work for uuid in some or ()],
            }
    return answer


def answer_pings(
    manager: Manager, workers: int = 1, plain_plugins: Collection[str] = ()
) -> None:
    """Call it in each worker, before Nova starts its RPC server."""
    name = _ProtectedName(manager.service_name)
    name.introduction, name.workers = _introduce(name), workers
    name.introduction['plain_plugins'] = list(plain_plugins)
    manager.service_name = name


def advice_on(plain_plugins: Collection[str]) -> str:
    return (
        f'these filters and weighers run on every host, since they are not '
        f"Nova's own or are patched: {', '.join(plain_plugins)}; a class can "
        f'name the HostState attributes that it reads in saferaces_depends_on'
    )


@contextlib.contextmanager
def working_on(instance_uuids: Collection[str] | None) -> Iterator[None]:
    """Keeps recovery from taking these servers' operation for dead.

    With None, it keeps recovery from taking any for dead.
    """
    token = object()
    _work[token] = instance_uuids
    try:
        yield
    finally:
        del _work[token]


class ApiAnnouncement:
    def __init__(self, database: sa.engine.Engine) -> None:
        self._database = database
        introduction = _introduce('api')
        if releases.is_standalone_api():
            # The standalone API registers under its address, not its host.
            introduction['listed_as'] = CONF.osapi_compute_listen
        self._name = f'{API_PREFIX}{introduction["worker"]}'
        self._row = {
            'name': self._name,
            'owner': f'{CONF.host[:200]}:{os.getpid()}:',
            'acquired_at': engine.Now(),
            'checks': 0,
        }
        self._introduction = introduction

    def renew(self) -> None:
        expiry = engine.Now() + engine.milliseconds(3 * API_BEAT)
        ours = LEASES.update().where(LEASES.c.name == self._name)
        # The next renewal tries again. Requests log database errors.
        with contextlib.suppress(Exception), self._database.begin() as conn:
            note = json.dumps(_in_this_mode(self._introduction))
            now = {'expires_at': expiry, 'note': note}
            if not conn.execute(ours.values(now)).rowcount:
                conn.execute(LEASES.insert().values(**now, **self._row))


def announce_api() -> None:
    """Keep announcing for as long as the process that loaded Nova lives."""
    url = api_db.get_engine().url
    if url.get_backend_name() == 'sqlite':
        return  # Nova's tests: a second engine would see another database.
    is_mysql = url.get_backend_name() in ('mysql', 'mariadb')
    # With no pool, a worker that is forked later inherits nothing in use.
    announcement = ApiAnnouncement(
        sa.create_engine(
            url,
            poolclass=sa.pool.NullPool,
            connect_args={'read_timeout': API_BEAT} if is_mysql else {},
        )
    )
    announcement.renew()
    threads.repeat_natively(announcement.renew, API_BEAT)
