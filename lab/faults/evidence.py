"""What the logs and the audit say at the end of a run."""

from __future__ import annotations

import json
import re
import subprocess

from lab import processes
from lab import site
from lab.cloud import Lab
from lab.errors import LabError
from lab.faults.history import Refusal

REFUSAL = re.compile(
    r'Refusing (\S+) of server (\S+): request (\S+) is fenced'
)
AUDIT_TIMEOUT = 300


def refusals(lab: Lab) -> list[Refusal]:
    found = {
        match
        for name in lab.names('conductor')
        for match in REFUSAL.findall(
            lab.log_path(name).read_text(errors='replace')
        )
    }
    return [Refusal(*match) for match in sorted(found)]


def audit(lab: Lab, *arguments: str) -> list[str]:
    """Run the command, keep its output, and return its subjects."""
    done = subprocess.run(
        [
            *(site.program('nova-saferaces'), 'audit', '-f', 'json'),
            f'--config-file={lab.nova_conf}',
            *arguments,
        ],
        env=processes.environment({}),
        cwd=lab.directory,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=AUDIT_TIMEOUT,
    )
    log = lab.directory / 'log' / f'audit{"".join(arguments)}.log'
    log.write_text(done.stdout + done.stderr)
    if done.returncode not in (0, 1) or not done.stdout:
        raise LabError(f'The audit failed; see {log}.')
    return sorted({row['Subject'] for row in json.loads(done.stdout)})
