"""The writes that idle compute hosts make, at Nova's default intervals."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent import futures
import contextlib
import threading
import time

import pymysql

from lab import mariadb
from lab.cloud import Lab

_TICK = 0.5
_DEADLOCK = 1213
# Each table's interval in seconds, and what a host then writes.
_WRITES = {
    'services': (10, 'report_count = report_count + 1, last_seen_up = @now'),
    'compute_nodes': (60, 'disk_available_least = free_disk_gb - RAND() * 4'),
}


@contextlib.contextmanager
def beating(lab: Lab) -> Iterator[None]:
    done = threading.Event()
    with futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(_beat, lab, done)
        try:
            yield
        finally:
            done.set()
            running.result()


def skip_a_minute(lab: Lab) -> None:
    """Have every host make its writes now."""
    with mariadb.connect(lab.site, 'nova_cell1') as connection:
        cursor = connection.cursor()
        cursor.execute('SET @now = UTC_TIMESTAMP()')
        for table, (_, change) in _WRITES.items():
            _execute(cursor, f'UPDATE {table} SET {change}, updated_at = @now')


def _beat(lab: Lab, done: threading.Event) -> None:
    with mariadb.connect(lab.site, 'nova_cell1') as connection:
        cursor = connection.cursor()
        cursor.execute(
            'SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED'
        )
        start, tick = time.monotonic(), 0
        while not done.wait(start + tick * _TICK - time.monotonic()):
            cursor.execute('SET @now = UTC_TIMESTAMP()')
            for table, (interval, change) in _WRITES.items():
                turns = round(interval / _TICK)
                # By key, since a scan of the table would be load of our own.
                cursor.execute(f'SELECT MAX(id) AS last FROM {table}')
                last = cursor.fetchone()['last'] or 0
                due = list(range(tick % turns, last + 1, turns)) or [0]
                _execute(
                    cursor,
                    f'UPDATE {table} SET {change}, updated_at = @now '
                    'WHERE id IN %s',
                    due,
                )
            tick += 1


def _execute(
    cursor: pymysql.cursors.Cursor, sql: str, *ids: list[int]
) -> None:
    try:
        cursor.execute(sql, ids or None)
    except pymysql.OperationalError as error:
        if error.args[0] != _DEADLOCK:
            raise
