"""Turn the plugin on or off one service at a time."""

from __future__ import annotations

import logging
import random
import time

from lab.cloud import Lab
from lab.faults.checker.servers import AFTERMATH
from lab.faults.history import Fault
from lab.faults.history import History
from lab.faults.history import Phase
from lab.services import CONTROL_KINDS

LOG = logging.getLogger(__name__)

# Seconds in each mix of services: long enough for boots to be judged in it.
DWELL = AFTERMATH + 15


def roll(lab: Lab, history: History, protected: bool) -> None:
    goal = 'protected' if protected else 'stock'
    names = lab.names(*CONTROL_KINDS)
    random.Random(f'{goal} {history.seed}').shuffle(names)
    history.phases.append(Phase(time.time(), 'mixed'))
    for name in names:
        LOG.info('Restarting %s as %s', name, goal)
        switch = Fault(
            'switch',
            time.time(),
            role=lab.services[name].kind,
            detail=f'{name} to {goal}',
            hits=1,
        )
        history.faults.append(switch)
        lab.set_protected(name, protected=protected)
        switch.ended = time.time()
        if name == names[-1]:
            history.phases.append(Phase(switch.ended, goal))
        time.sleep(DWELL)
