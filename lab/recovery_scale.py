"""Times recovery's look on a cloud of rows: python -m lab.recovery_scale"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Sized
import statistics
import sys
import time

from nova import context as nova_context
import psutil

from lab import mariadb
from lab.cloud import Lab
from lab.errors import LabError
from lab.spec import Spec
from nova_saferaces.cloud import cells
from nova_saferaces.cmd import nova_conf
from nova_saferaces.recovery import operations

SERVERS_PER_HOST = 20
BUSY = 200
FAILED = 50
RUNS = 5

_LAST_MONTH = 'UTC_TIMESTAMP() - INTERVAL 30 DAY'
_LATELY = 'UTC_TIMESTAMP() - INTERVAL 20 MINUTE'


def _uuid(kind: int) -> str:
    """They ascend with the rows' number, so the indexes are quick to fill."""
    return f"CONCAT(LPAD(seq, 8, '0'), '-0000-4000-8000-{kind:012}')"


def _insert(table: str, numbers: str, when: str, **columns: object) -> str:
    """A row for each `seq` of one of MariaDB's sequence tables."""
    columns = {'created_at': when, 'updated_at': when, **columns}
    if not table.startswith('nova_api.'):
        columns['deleted'] = 0
    names = ', '.join(f'`{name}`' for name in columns)
    values = ', '.join(map(str, columns.values()))
    return f'INSERT INTO {table} ({names}) SELECT {values} FROM {numbers}'


def _hosts(count: int) -> Iterator[str]:
    numbers, name = f'seq_1_to_{count}', "CONCAT('host-', seq)"
    yield _insert(
        'services',
        numbers,
        'UTC_TIMESTAMP()',
        uuid=_uuid(1),
        host=name,
        binary="'nova-compute'",
        topic="'compute'",
        last_seen_up='UTC_TIMESTAMP()',
        **dict.fromkeys(('report_count', 'disabled', 'forced_down'), 0),
    )
    sizes = ('vcpus', 'memory_mb', 'local_gb')
    yield _insert(
        'compute_nodes',
        numbers,
        'UTC_TIMESTAMP()',
        uuid=_uuid(2),
        host=name,
        hypervisor_hostname=name,
        hypervisor_type="'QEMU'",
        hypervisor_version=1,
        cpu_info="'{}'",
        **dict.fromkeys(sizes, 4096),
        **{f'{size}_used': 0 for size in sizes},
    )


def _servers(hosts: int) -> Iterator[str]:
    count = hosts * SERVERS_PER_HOST
    server, host = _uuid(3), f"CONCAT('host-', 1 + MOD(seq, {hosts}))"
    everyone = f'seq_1_to_{count}'
    # No server is in two of these, as every step is a multiple of ten.
    moved = f'seq_10_to_{count}_step_10'
    busy = f'seq_1_to_{10 * BUSY}_step_10'
    failed = f'seq_2_to_{10 * FAILED}_step_10'

    yield _insert(
        'instances',
        everyone,
        _LAST_MONTH,
        id='seq',
        uuid=server,
        host=host,
        node=host,
        project_id="'residents'",
        vm_state="'active'",
        hidden=0,
    )
    yield _insert(
        'nova_api.instance_mappings',
        everyone,
        _LAST_MONTH,
        instance_uuid=server,
        project_id="'residents'",
        queued_for_delete=0,
        cell_id="(SELECT id FROM nova_api.cell_mappings WHERE name = 'cell1')",
    )
    for numbers, task_state in ((busy, "'deleting'"), (failed, 'NULL')):
        yield (
            f'UPDATE instances JOIN {numbers} ON id = seq '
            f'SET task_state = {task_state}, updated_at = {_LATELY}'
        )
    for index, (numbers, when, action, event, result) in enumerate(
        (
            (everyone, _LAST_MONTH, 'create', 'compute_build', 'Success'),
            (failed, _LATELY, 'migrate', 'cold_migrate', 'Error'),
            (busy, _LATELY, 'delete', None, None),
        )
    ):
        action_id = f'seq + {index * count}'
        yield _insert(
            'instance_actions',
            numbers,
            when,
            id=action_id,
            instance_uuid=server,
            request_id=f"CONCAT('req-', {_uuid(4 + index)})",
            action=f"'{action}'",
            start_time=when,
            message="'Error'" if result == 'Error' else 'NULL',
        )
        if event:
            yield _insert(
                'instance_actions_events',
                numbers,
                when,
                action_id=action_id,
                event=f"'{event}'",
                result=f"'{result}'",
                start_time=when,
                finish_time=when,
            )
    for numbers, when, status in (
        (moved, _LAST_MONTH, 'confirmed'),
        (failed, _LATELY, 'error'),
    ):
        yield _insert(
            'migrations',
            numbers,
            when,
            uuid=_uuid(7),
            instance_uuid=server,
            source_compute=host,
            migration_type="'migration'",
            status=f"'{status}'",
        )


def _fill(lab: Lab, hosts: int) -> None:
    with mariadb.connect(lab.site, 'nova_cell1') as connection:
        for statement in (
            'SET foreign_key_checks = 0',
            *_hosts(hosts),
            *_servers(hosts),
            # Or query plans would depend on when InnoDB last looked.
            'ANALYZE TABLE services, compute_nodes, instances, migrations, '
            'instance_actions, instance_actions_events, '
            'nova_api.instance_mappings',
        ):
            connection.cursor().execute(statement)


def _time(
    lab: Lab, look: Callable[[cells.AllCells], Sized], expected: int
) -> list[float]:
    """The medians of the wall time and of MariaDB's CPU time, in seconds."""
    context = nova_context.get_admin_context()
    database = psutil.Process(lab.pids('mariadb')[0])

    def clocks() -> tuple[float, float]:
        used = database.cpu_times()
        return time.monotonic(), used.user + used.system

    runs = []
    for _ in range(RUNS):
        before = clocks()
        found = len(look(cells.AllCells(context)))
        runs.append([now - then for now, then in zip(clocks(), before)])
        if found != expected:
            raise LabError(f'{look.__name__} found {found}, not {expected}.')
    return [statistics.median(each) for each in zip(*runs)]


def measure(directory: str, hosts: int) -> None:
    with Lab.create(directory, Spec(only=['mariadb'])) as lab:
        _fill(lab, hosts)
        nova_conf.load_config([f'--config-file={lab.nova_conf}'])
        print(f'{hosts:,} hosts, {hosts * SERVERS_PER_HOST:,} servers\n')
        print('| Look | Found | Milliseconds | CPU ms, mariadb |')
        print('|' + ' --- |' * 4)
        for look, expected in (
            (operations.find, BUSY),
            (operations.lately_failed, FAILED),
        ):
            wall, cpu = _time(lab, look, expected)
            print(
                f'| {look.__name__} | {expected} '
                f'| {wall * 1000:,.0f} | {cpu * 1000:,.0f} |'
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('hosts', type=int, nargs='?', default=10000)
    parser.add_argument('--dir', default='.lab-recovery')
    args = parser.parse_args()
    if args.hosts * SERVERS_PER_HOST < 10 * BUSY:
        parser.error(f'use {10 * BUSY // SERVERS_PER_HOST} hosts or more')
    try:
        measure(args.dir, args.hosts)
    except LabError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == '__main__':
    sys.exit(main())
