"""Run probes for a number of trials, and count the wrong ones."""

from __future__ import annotations

from collections.abc import Sequence
import contextlib
import dataclasses
import json
import textwrap
from typing import Any

import prettytable

from nova_saferaces.probes import catalog
from nova_saferaces.probes import cloud as cloud_api
from nova_saferaces.probes import environment
from nova_saferaces.probes import errors
from nova_saferaces.probes.races import base

HELD = 'held'
RACE = 'race'
UNKNOWN = 'unknown'
LABELS = {HELD: 'held', RACE: 'RACE SEEN', UNKNOWN: 'could not tell'}


@dataclasses.dataclass(frozen=True)
class Result:
    probe: str
    verdict: str
    wrong: int
    # Those that ran to an answer.
    trials: int
    # The first wrong trial, or why there is no verdict, or the last trial.
    detail: str


@dataclasses.dataclass(frozen=True)
class Report:
    results: dict[str, Result]
    # What clean-up could not remove, and why.
    leftovers: dict[str, str]

    def as_table(self) -> str:
        columns = ['Probe', 'Verdict', 'Wrong', 'Observed']
        table = prettytable.PrettyTable(columns)
        table.align = 'l'
        table.max_width['Observed'] = 50
        for name, result in self.results.items():
            wrong = f'{result.wrong}/{result.trials}'
            table.add_row([name, LABELS[result.verdict], wrong, result.detail])
        return table.get_string()

    def as_json(self) -> str:
        document = {
            'results': [dataclasses.asdict(r) for r in self.results.values()],
            'leftovers': list(self.leftovers),
        }
        return json.dumps(document, indent=2)


def plan(
    env: environment.Environment, names: Sequence[str], trials: int
) -> str:
    """What a run would create, for the user to agree to."""
    size = env.small
    width = max(map(len, names))
    lines = [
        f'Cloud:  {env.cloud.region.name}',
        f'Hosts:  {", ".join(host.name for host in env.hosts)}',
        f'Image:  {env.image.get("name") or env.image["id"]}',
        f'Trials: {trials} of each probe',
        '',
        textwrap.fill(
            f'Probes that boot servers share a temporary project, private '
            f'flavors and placement traits on those hosts, and first boot one '
            f'server on each host; Nova ranks a host last after a build fails '
            f'there. Unless stated, a server has 1 CPU, '
            f'{size["MEMORY_MB"]} MB, {size["DISK_GB"]} GB of disk and no '
            f'network. Each trial creates, then removes:',
            width=79,
        ),
        '',
        *(f'  {n:{width}}  {catalog.PROBES[n].creates}' for n in names),
        '',
        f'All of it is named {env.cleanup.prefix}-*.',
    ]
    return '\n'.join(lines)


def run(
    cloud: cloud_api.Cloud,
    names: Sequence[str] = tuple(catalog.DEFAULT),
    trials: int = 1,
    **options: Any,
) -> Report:
    """Run the probes without asking. The options go to `Environment`."""
    return run_on(environment.Environment(cloud, **options), names, trials)


def run_on(
    env: environment.Environment, names: Sequence[str], trials: int
) -> Report:
    probes = [catalog.PROBES[name] for name in names]
    with env.cleanup.scope():
        results = {
            probe.name: run_probe(probe(env), trials) for probe in probes
        }
    return Report(results, env.cleanup.leftovers)


def run_probe(
    probe: base.Probe,
    trials: int,
    around_trial: contextlib.AbstractContextManager[Any] | None = None,
) -> Result:
    """Run one probe, inside a scope of its environment's clean-up."""
    env = probe.env
    around_trial = around_trial or contextlib.nullcontext()
    seen: list[base.Observation] = []
    obstacle = None
    try:
        _require_clean_slate(env)
        with env.cleanup.scope():
            env.progress(f'{probe.name}: checking preconditions')
            probe.prepare()
            for number in range(1, trials + 1):
                _require_clean_slate(env)
                with env.cleanup.scope(), around_trial:
                    seen.append(probe.trial())
                env.progress(
                    f'{probe.name} {number}/{trials}: '
                    f'{"right" if seen[-1].right else "WRONG"}: '
                    f'{seen[-1].text}'
                )
    except errors.CannotTell as error:
        obstacle = str(error)
        if not env.cleanup.interrupted:
            env.progress(f'{probe.name}: could not tell: {obstacle}')
    return conclude(probe.name, seen, obstacle)


def conclude(
    name: str, seen: Sequence[base.Observation], obstacle: str | None
) -> Result:
    """One wrong trial is a race, even if an obstacle ended the trials."""
    wrong = [observation for observation in seen if not observation.right]
    if wrong:
        verdict, detail = RACE, wrong[0].text
    elif obstacle or not seen:
        verdict, detail = UNKNOWN, obstacle or 'no trial was run'
    else:
        verdict, detail = HELD, seen[-1].text
    return Result(name, verdict, len(wrong), len(seen), detail)


def _require_clean_slate(env: environment.Environment) -> None:
    env.cleanup.check_interrupt()
    if env.cleanup.leftovers:
        raise errors.CannotTell('stopped, because a clean-up failed')
