"""Times the record of a decision: python -m lab.record_cost

A benchmark's drift is larger than this cost, so it cannot show it.
"""

from __future__ import annotations

import time
import uuid

from nova import context
from nova import objects
import psutil

from lab.cloud import Lab
from lab.spec import Spec
from nova_saferaces.cmd import nova_conf
from nova_saferaces.db import decisions
from nova_saferaces.db import schema
from nova_saferaces.scheduler import outcome
from nova_saferaces.scheduler import rankings

RECORDS = 1000


def _record() -> None:
    server, hosts = str(uuid.uuid4()), [f'host-{n}' for n in range(5)]
    chosen = [objects.Selection(service_host=h, nodename=h) for h in hosts[:3]]
    ranking = rankings.Ranking(
        left=[('ServerGroupAntiAffinityFilter', 1000)] * 5,
        best=[(host, host, 1.234) for host in hosts],
    )
    request = context.get_admin_context()
    made = outcome.Outcome(request, [server], [chosen])
    made.record('index', {server: ranking})


def main() -> None:
    with Lab.create('.lab-record', Spec(only=['mariadb'])) as lab:
        nova_conf.load_config([f'--config-file={lab.nova_conf}'])
        schema.ensure()
        database = psutil.Process(lab.pids('mariadb')[0])
        before, spent = sum(database.cpu_times()[:2]), [0.0, 0.0]
        for _ in range(RECORDS):
            # Each is written alone, as on a quiet cloud. That costs the most.
            for index, step in enumerate((_record, decisions.flush)):
                began = time.process_time()
                step()
                spent[index] += time.process_time() - began
        spent.append(sum(database.cpu_times()[:2]) - before)
        written = len(decisions.newest(RECORDS))
    for title, seconds in zip(('request', 'writer', 'MariaDB'), spent):
        print(f'{title}: {1000 * seconds / written:.2f} ms of CPU time each')


if __name__ == '__main__':
    main()
