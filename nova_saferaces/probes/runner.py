"""Run probes for a number of trials, and count the wrong ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
import contextlib
import dataclasses
from typing import Any

from nova_saferaces.probes import catalog
from nova_saferaces.probes import cloud as cloud_api
from nova_saferaces.probes import environment
from nova_saferaces.probes import errors
from nova_saferaces.probes.races import base

HELD = 'held'
RACE = 'race'
UNKNOWN = 'unknown'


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
    around_trial: Callable[
        [], contextlib.AbstractContextManager[Any]
    ] = contextlib.nullcontext,
) -> Result:
    """Run one probe, inside a scope of its environment's clean-up."""
    env = probe.env
    seen: list[base.Observation] = []
    obstacle = None
    try:
        _require_clean_slate(env)
        with env.cleanup.scope():
            env.progress(f'{probe.name}: checking preconditions')
            probe.prepare()
            for number in range(1, trials + 1):
                _require_clean_slate(env)
                with env.cleanup.scope(), around_trial():
                    seen.append(probe.trial())
                env.progress(
                    f'{probe.name} {number}/{trials}: '
                    f'{"right" if seen[-1].right else "WRONG"}: '
                    f'{seen[-1].text}'
                )
    except errors.CannotTell as error:
        obstacle = str(error)
        if not env.stop.requested:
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
    env.stop.check()
    if env.cleanup.leftovers:
        raise errors.CannotTell('stopped, because a clean-up failed')
