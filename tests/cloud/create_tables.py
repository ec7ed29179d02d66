"""Fork workers that all need the plugin's tables at the same moment.

Usage: python -m tests.cloud.create_tables WORKERS --config-file=FILE...
Exits with the number of workers that failed.
"""

import multiprocessing
import sys

from nova import config
from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces.db import schema


def work(barrier):
    barrier.wait()
    schema.ensure()


def main():
    count = int(sys.argv[1])
    conf.register(cfg.CONF)
    config.parse_args(['create_tables', *sys.argv[2:]], init_rpc=False)
    forking = multiprocessing.get_context('fork')
    barrier = forking.Barrier(count)
    workers = [
        forking.Process(target=work, args=[barrier]) for _ in range(count)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return sum(worker.exitcode != 0 for worker in workers)


if __name__ == '__main__':
    sys.exit(main())
