"""One half of the demo: every scenario on stock Nova, or on protected.

It runs as a process of its own, since Nova's state is global, and writes one
JSON object a line for ``compare`` to read.
"""

from __future__ import annotations

# First: it picks threads or eventlet, which must precede every other import.
from nova_saferaces.tools.demo import cloud  # isort: skip

import contextlib
import dataclasses
import json
import sys
from typing import Any

from nova_saferaces.probes import environment
from nova_saferaces.probes import runner
from nova_saferaces.tools.demo import scenarios

TIMEOUT = 120


def play(
    scenario: scenarios.Scenario, env: environment.Environment
) -> runner.Result:
    force = scenario.force() if scenario.force else None
    result = runner.run_probe(
        scenario.probe(env),
        trials=1,
        around_trial=lambda: force or contextlib.nullcontext(),
    )
    if force and not force.applied and result.verdict == runner.HELD:
        return dataclasses.replace(
            result,
            verdict=runner.UNKNOWN,
            detail='the forced step was never reached',
        )
    return result


def main(half: str) -> None:
    # Nova's test fixtures may take over sys.stdout.
    pipe = sys.stdout

    def emit(**event: Any) -> None:
        print(json.dumps(event), file=pipe, flush=True)

    emit(progress=f'starting {len(scenarios.HOST_SIZES)} fake hosts')
    with cloud.InProcessCloud(half == 'protected', scenarios.HOST_SIZES) as up:
        env = environment.Environment(up.connect(), timeout=TIMEOUT)
        with env.cleanup.scope():
            for number, scenario in enumerate(scenarios.SCENARIOS, 1):
                step = f'{number}/{len(scenarios.SCENARIOS)}'
                emit(progress=f'{step} {scenario.report}: {scenario.title}')
                result = play(scenario, env)
                emit(
                    progress=f'{step} saw: {result.detail}',
                    outcome={
                        'report': scenario.report,
                        'title': scenario.title,
                        'note': scenario.note,
                        'fixed_in': scenario.fixed_in,
                        'verdict': result.verdict,
                        'detail': result.detail,
                    },
                )


if __name__ == '__main__':
    main(sys.argv[1])
