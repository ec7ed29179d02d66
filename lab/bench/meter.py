"""What a scheduler consumes, read from outside its processes."""

from __future__ import annotations

import re

import psutil

from lab.cloud import Lab
from lab.site import USER
from lab.spec import LOOPBACK

#: The schedulers' own database account, by which their SQL is counted.
ACCOUNT = 'scheduler'

_PLACEMENT_CALL = re.compile(rb'" status: \d{3} len: ')


def open_account(lab: Lab) -> None:
    lab.sql('mysql', 'SET GLOBAL userstat = 1')
    lab.sql(
        'mysql',
        'GRANT ALL ON *.* TO %s@%s IDENTIFIED BY %s',
        ACCOUNT,
        LOOPBACK,
        lab.site.password,
    )
    lab.sql(
        'nova_api',
        'UPDATE cell_mappings SET database_connection = '
        'REPLACE(database_connection, %s, %s)',
        f'//{USER}:',
        f'//{ACCOUNT}:',
    )


def database_url(lab: Lab, database: str) -> str:
    return lab.database_url(database).replace(f'//{USER}:', f'//{ACCOUNT}:')


class Meter:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._log_offset = 0
        self._placement_calls = 0

    def totals(self, scheduler: str | None) -> dict[str, float]:
        """Running totals; subtract two readings."""
        return {
            'scheduler_cpu_ms': self.cpu_ms(scheduler) if scheduler else 0,
            'placement_cpu_ms': self.cpu_ms('placement'),
            'database_cpu_ms': self.cpu_ms('mariadb'),
            'sql_statements': self._statements() if scheduler else 0,
            'placement_calls': self._calls(),
        }

    def worker_mb(self, scheduler: str) -> float:
        """The resident size of its largest worker."""
        return max(
            psutil.Process(pid).memory_info().rss / 2**20
            for pid in self._lab.worker_pids(scheduler)
        )

    def cpu_ms(self, service: str) -> float:
        times = (
            psutil.Process(p).cpu_times() for p in self._lab.pids(service)
        )
        return 1000 * sum(each.user + each.system for each in times)

    def _statements(self) -> int:
        rows = self._lab.sql(
            'information_schema',
            'SELECT select_commands + update_commands + other_commands AS n '
            'FROM user_statistics WHERE user = %s',
            ACCOUNT,
        )
        return sum(row['n'] for row in rows)

    def _calls(self) -> int:
        with self._lab.log_path('placement').open('rb') as log:
            log.seek(self._log_offset)
            self._placement_calls += len(_PLACEMENT_CALL.findall(log.read()))
            self._log_offset = log.tell()
        return self._placement_calls
