"""Runs scenarios and probes many times, and counts the wrong outcomes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
import dataclasses
import functools
import json
import logging
from typing import Any

from keystoneauth1 import exceptions as ks_exceptions
import oslo_messaging
import prettytable

from lab.cloud import Lab
from lab.errors import LabError
from lab.trials import aggregates
from lab.trials import builds
from lab.trials import changes
from lab.trials import duplicates
from lab.trials import variants
from lab.trials.stage import Stage
from nova_saferaces.probes import catalog
from nova_saferaces.probes import cloud as probe_cloud
from nova_saferaces.probes import errors as probe_errors
from nova_saferaces.probes import runner
from nova_saferaces.probes.races.base import Observation

LOG = logging.getLogger(__name__)

Scenario = Callable[[Stage], Observation]

SCENARIOS: dict[str, Scenario] = {
    'added-hosts-seen': changes.add_hosts,
    'removed-hosts-seen': changes.remove_hosts,
    'metadata-seen': changes.set_metadata,
    'lost-fanout': aggregates.lost_fanout,
    'respawned-workers': aggregates.respawned_workers,
    'duplicate-in-turn': duplicates.in_turn,
    'duplicate-at-once': duplicates.at_once,
    'failing-host': builds.failing_host,
    'failing-first-spawns': builds.failing_first_spawns,
    'killed-scheduler': builds.killed_scheduler,
}
# Run only when named.
LARGE_SCENARIOS: dict[str, Scenario] = {
    'exact-fill-80': builds.exact_fill,
    '200-add-hosts': aggregates.many_add_hosts,
    'duplicate-1000-in-turn': functools.partial(
        duplicates.in_turn, count=1000
    ),
    'duplicate-1000-at-once': functools.partial(
        duplicates.at_once, count=1000
    ),
}
_ALL_SCENARIOS = {**SCENARIOS, **LARGE_SCENARIOS}


def run(lab: Lab, names: Sequence[str], trials: int) -> list[runner.Result]:
    names = names or [*catalog.DEFAULT, *SCENARIOS]
    known = [*catalog.DEFAULT, *variants.VARIANTS, *_ALL_SCENARIOS]
    if unknown := [name for name in names if name not in known]:
        raise LabError(
            f'No such race: {", ".join(unknown)}. '
            f'There are: {", ".join(known)}.'
        )
    if lab.spec.only or not all(map(lab.is_ready, lab.services)):
        raise LabError('Trials need a whole lab with every service up.')
    probes = [name for name in names if name in catalog.DEFAULT]
    results = _run_probes(lab, probes, trials) if probes else []
    for name in names:
        if name in variants.VARIANTS:
            results.append(_run_variant(lab, name, trials))
        elif name in _ALL_SCENARIOS:
            results.append(_run_scenario(lab, name, trials))
    return results


def exit_status(results: Sequence[runner.Result]) -> int:
    verdicts = {result.verdict for result in results}
    if runner.RACE in verdicts:
        return 1
    return 2 if runner.UNKNOWN in verdicts else 0


def as_table(results: Sequence[runner.Result]) -> str:
    table = prettytable.PrettyTable(['Race', 'Wrong', 'Observed'], align='l')
    table.set_style(prettytable.TableStyle.MARKDOWN)
    for result in results:
        unknown = result.verdict == runner.UNKNOWN
        detail = (
            f'could not tell: {result.detail}' if unknown else result.detail
        )
        table.add_row(
            [result.probe, f'{result.wrong}/{result.trials}', detail]
        )
    return table.get_string()


def as_json(results: Sequence[runner.Result]) -> str:
    return json.dumps([dataclasses.asdict(r) for r in results], indent=2)


def _run_probes(
    lab: Lab, names: Sequence[str], trials: int, **options: Any
) -> list[runner.Result]:
    try:
        cloud = probe_cloud.connect(lab.cloud_name, str(lab.clouds_yaml))
        report = runner.run(cloud, names, trials, progress=LOG.info, **options)
    except probe_errors.CannotTell as error:
        raise LabError(f'The probes cannot run: {error}') from error
    for what, why in report.leftovers.items():
        LOG.warning('Left behind: %s: %s', what, why)
    return list(report.results.values())


def _run_variant(lab: Lab, name: str, trials: int) -> runner.Result:
    variant = variants.VARIANTS[name]
    LOG.info('%s: restarting services with other settings', name)
    with variant.set_up(lab):
        [result] = _run_probes(
            lab,
            [variant.probe],
            trials,
            placement_limit=variant.placement_limit,
        )
    return dataclasses.replace(result, probe=name)


def _run_scenario(lab: Lab, name: str, trials: int) -> runner.Result:
    seen: list[Observation] = []
    obstacle = None
    try:
        for number in range(1, trials + 1):
            with Stage(lab) as stage:
                seen.append(_ALL_SCENARIOS[name](stage))
            right, text = seen[-1]
            verdict = 'right' if right else 'WRONG'
            LOG.info('%s %d/%d: %s: %s', name, number, trials, verdict, text)
    except (
        LabError,
        ks_exceptions.ClientException,
        oslo_messaging.MessagingException,
    ) as error:
        obstacle = str(error).splitlines()[0]
        LOG.warning('%s: could not tell: %s', name, obstacle)
    return runner.conclude(name, seen, obstacle)
