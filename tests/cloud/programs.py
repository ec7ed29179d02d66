"""The real commands, run against a lab as an operator would run them."""

import json
import subprocess

from lab import processes
from lab import site


def run(lab, program, *arguments):
    return subprocess.run(
        [site.program(program), *map(str, arguments)],
        env=processes.environment(
            {'OS_CLIENT_CONFIG_FILE': str(lab.clouds_yaml)}
        ),
        cwd=lab.directory,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=3 * 3600,
    )


def probe(lab, names, trials):
    """The exit status, and each probe's result by name."""
    done = run(
        lab,
        'nova-saferaces',
        'probe',
        f'--os-cloud={lab.cloud_name}',
        '--yes',
        '--format=json',
        f'--trials={trials}',
        *(f'--probe={name}' for name in names),
    )
    if not done.stdout:
        raise AssertionError(f'The probes did not run:\n{done.stderr}')
    report = json.loads(done.stdout)
    return done.returncode, {r['probe']: r for r in report['results']}
