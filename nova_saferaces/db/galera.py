"""Makes reads on a Galera cluster see every commit that came before them.

Each promise rests on "write, then read what the others wrote". A node that
lags would hide their writes, so its reads must wait until it has caught up.
"""

from __future__ import annotations

from collections.abc import Callable
import contextlib
import os
from typing import TYPE_CHECKING

from oslo_config import cfg
from oslo_context import context
import sqlalchemy as sa

from nova_saferaces import mode
from nova_saferaces import threads

if TYPE_CHECKING:
    from nova.api.openstack.wsgi import Request
    from sqlalchemy.engine.interfaces import DBAPIConnection

#: The bit of wsrep_sync_wait that covers SELECT and BEGIN.
READS = 1
# Writes too. On a node that lags, one would conflict with its sender's last
# write to that row, and Nova does not repeat all of them.
_READS_AND_WRITES = 7

_SETTINGS = "VARIABLES WHERE Variable_name IN ('wsrep_on', 'wsrep_sync_wait')"

# By request ID, since Nova reads the cells in other threads.
_only_reading: set[str] = set()
_serves_metadata: threads.Current[bool] = threads.Current()


def process_stack(
    stock: Callable[..., object],
    resource: object,
    request: Request,
    *args: object,
) -> object:
    """No promise rests on an API GET, so it need not wait for any node."""
    asker = request.environ.get('nova.context')
    if request.method != 'GET' or not asker:
        return stock(resource, request, *args)
    _only_reading.add(asker.request_id)
    try:
        return stock(resource, request, *args)
    finally:
        _only_reading.discard(asker.request_id)


def get_metadata(
    stock: Callable[..., object], *args: object, **kwargs: object
) -> object:
    """A guest's metadata need not wait. Its reads have no request ID."""
    with _serves_metadata.set(True):
        return stock(*args, **kwargs)


def sync_wait(connection: DBAPIConnection, scope: str) -> int | None:
    """The SESSION or GLOBAL wsrep_sync_wait. None if it is not Galera."""
    if not hasattr(connection, 'get_server_info'):  # MySQL's drivers have it.
        return None
    with contextlib.closing(connection.cursor()) as cursor:
        cursor.execute(f'SHOW {scope} {_SETTINGS}')
        found = {row[0]: row[1] for row in cursor.fetchall()}
    is_galera = found.get('wsrep_on') == 'ON'
    return int(found['wsrep_sync_wait']) if is_galera else None


def on_checkout(
    connection: DBAPIConnection,
    record: sa.pool.ConnectionPoolEntry,
    proxy: object,
) -> None:
    """For Nova's connections too, since it counts quota and group members."""
    known = record.info  # Emptied when the connection is made anew.
    if known.get('pid', os.getpid()) != os.getpid():
        return  # Its socket is the parent's, and oslo.db is about to drop it.
    request_id = getattr(context.get_current(), 'request_id', None)
    is_wanted = cfg.CONF.saferaces.causal_reads and not (
        mode.is_shadow()
        or request_id in _only_reading
        or _serves_metadata.get()
    )
    if is_wanted == known.get('saferaces_is_causal', False):
        return
    try:
        _set(connection, known, is_wanted)
    except connection.OperationalError as error:
        # With SQLAlchemy 1.4, nothing has yet tested the connection.
        raise sa.exc.DisconnectionError(error) from error


def _set(connection: DBAPIConnection, known: dict, is_wanted: bool) -> None:
    if 'saferaces_sync_wait' not in known:
        known['saferaces_sync_wait'] = sync_wait(connection, 'SESSION')
    configured = known['saferaces_sync_wait']
    if configured is not None:
        value = configured | _READS_AND_WRITES if is_wanted else configured
        with contextlib.closing(connection.cursor()) as cursor:
            cursor.execute('SET SESSION wsrep_sync_wait = %s', (value,))
    known['saferaces_is_causal'] = is_wanted
