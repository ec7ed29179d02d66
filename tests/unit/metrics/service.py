"""A stand-in service: for each line that it reads, a new worker records."""

import logging
import os
import sys
import time

if sys.argv[1] == 'eventlet':
    import eventlet

    eventlet.monkey_patch()

from oslo_config import cfg  # noqa: E402

from nova_saferaces import conf  # noqa: E402
from nova_saferaces import metrics  # noqa: E402


def main(service, port, state_path):
    logging.basicConfig()
    conf.register(cfg.CONF)
    cfg.CONF.register_opt(cfg.StrOpt('state_path', default=state_path))
    cfg.CONF.set_override('metrics_port', port, group='saferaces')
    metrics.start(service)
    # Still unsaved when the first worker is forked.
    metrics.count(metrics.CONFLICT, 100)
    # Reading blocks eventlet's hub, as an idle WSGI worker does.
    while line := sys.stdin.readline():
        if os.fork() == 0:
            with metrics.phase('total'):
                metrics.count(metrics.CONFLICT)
            metrics.lease_waited('group:1234', 0.3)
            metrics.set_findings({line.strip(): 2})
            time.sleep(600)
            os._exit(0)


main(*sys.argv[2:])
