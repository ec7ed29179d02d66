"""Times `nova-saferaces audit` on clouds of rows: python -m lab.audit_scale"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import os
import subprocess
import sys
import time

import psutil

from lab import processes
from lab import site
from lab.bench import fleet
from lab.cloud import Lab
from lab.errors import LabError
from lab.spec import Spec

SERVERS_PER_HOST = 10
# Of the servers, one in this many gets each kind of damage.
_RARITY = 500
_SERVICES = ('placement', 'mariadb')


def measure(directory: str, hosts: int) -> dict[str, float]:
    spec = Spec(protected=False, only=['placement', 'keystone'])
    with Lab.create(directory, spec) as lab:
        with contextlib.closing(fleet.Fleet(lab)) as rows:
            rows.populate(hosts)
        expected = _damage(lab)
        before = {name: _cpu_seconds(lab, name) for name in _SERVICES}
        started = time.monotonic()
        audit = subprocess.Popen(
            [
                site.program('nova-saferaces'),
                *('audit', f'--config-file={lab.nova_conf}', '--format=json'),
            ],
            env=processes.environment({}),
            stdout=subprocess.PIPE,
        )
        output = audit.stdout.read() if audit.stdout else b''
        _, status, usage = os.wait4(audit.pid, 0)
        seconds = time.monotonic() - started
        if os.waitstatus_to_exitcode(status) != 1:
            raise LabError('The audit did not finish; see its message above.')
        found = collections.Counter(row['Kind'] for row in json.loads(output))
        if found != expected:
            raise LabError(f'The audit found {found}, not {expected}.')
        return {
            'Hosts': hosts,
            'Servers': hosts * SERVERS_PER_HOST,
            'Findings': sum(found.values()),
            'Seconds': seconds,
            'Peak MB': usage.ru_maxrss / 1024,
            'CPU s, audit': usage.ru_utime + usage.ru_stime,
            **{
                f'CPU s, {name}': _cpu_seconds(lab, name) - before[name]
                for name in _SERVICES
            },
        }


def _damage(lab: Lab) -> dict[str, int]:
    """Delete some servers, and move others, behind placement's back."""
    lab.sql(
        'placement',
        "UPDATE allocations SET created_at = '2020-01-01 00:00:00'",
    )
    counts = {}
    for remainder, (kind, change) in enumerate(
        (
            ('orphaned-allocation', 'deleted = id'),
            ('wrong-host', "host = 'gone', node = 'gone'"),
        )
    ):
        chosen = f'WHERE MOD(id, {_RARITY}) = {remainder}'
        lab.sql('nova_cell1', f'UPDATE instances SET {change} {chosen}')
        counts[kind] = len(
            lab.sql('nova_cell1', f'SELECT id FROM instances {chosen}')
        )
    return counts


def _cpu_seconds(lab: Lab, name: str) -> float:
    times = [psutil.Process(pid).cpu_times() for pid in lab.pids(name)]
    return sum(each.user + each.system for each in times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        'hosts', type=int, nargs='*', default=[1000, 3000, 10000]
    )
    parser.add_argument('--dir', default='.lab-audit')
    args = parser.parse_args()
    fleet.SERVERS_PER_HOST = SERVERS_PER_HOST
    for number, hosts in enumerate(args.hosts):
        try:
            row = measure(args.dir, hosts)
        except LabError as error:
            print(error, file=sys.stderr)
            return 2
        if not number:
            print('|', ' | '.join(row), '|')
            print('|' + ' --- |' * len(row))
        print(
            '|', ' | '.join(f'{n:,.0f}' for n in row.values()), '|', flush=True
        )
    return 0


if __name__ == '__main__':
    sys.exit(main())
