"""Run the plugin's phases in a scratch directory, as stack.sh would."""

import os
import pathlib
import subprocess

import fixtures
from oslo_config import cfg

HERE = pathlib.Path(__file__).resolve().parent
REPOSITORY = HERE.parents[2]
SAMPLE = REPOSITORY / 'devstack' / 'local.conf'

# Names a DevStack checkout whose functions replace the stand-ins.
CHECKOUT = os.environ.get('DEVSTACK_DIR')
CHECKOUT_PARTS = 'functions functions-common stackrc inc lib'.split()

RECORDER = """#!/bin/sh
echo "${0#"$DEST"/} $*" >> "$DEST/calls"
exit %d
"""

# What stack.sh sets between loading its libraries and calling plugins.
PRELUDE = """
source "$FUNCTIONS"
function echo_summary { echo "$@"; }
NOVA_CONF_DIR=$DEST/etc
NOVA_CONF=$NOVA_CONF_DIR/nova.conf
NOVA_BIN_DIR=$DEST/bin
set -o errexit
run_phase source
"""


class DevStack(fixtures.Fixture):
    """The sample local.conf, plus ``settings`` at the end of its localrc.

    Programs that would change the machine only record their arguments.
    """

    def __init__(self, **settings):
        super().__init__()
        self.settings = settings

    def _setUp(self):
        self.dest = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.top = self.dest / 'devstack'
        self.etc = self.dest / 'etc'
        self.top.mkdir()
        self.etc.mkdir()
        if CHECKOUT:
            # Links, so that the checkout's own local.conf plays no part.
            for name in CHECKOUT_PARTS:
                target = pathlib.Path(CHECKOUT, name).resolve(strict=True)
                (self.top / name).symlink_to(target)

        settings = {
            'DEST': self.dest,
            'DATA_DIR': self.dest / 'data',
            'DEVSTACK_VENV': self.dest / 'venv',
            'REQUIREMENTS_DIR': self.dest / 'requirements',
            'HOST_IP': '127.0.0.1',
            **self.settings,
        }
        lines = ''.join(f'{k}="{v}"\n' for k, v in settings.items())
        localrc, marker, rest = SAMPLE.read_text().partition('[[post-config')
        (self.top / 'local.conf').write_text(localrc + lines + marker + rest)

        for program in (
            'bin/nova-manage',
            'bin/nova-saferaces',
            'bin/sudo',
            'nova.venv/bin/pip',
            'requirements/.venv/bin/edit-constraints',
            'venv/bin/pip',
        ):
            self.record(program)

    def record(self, program, status=0):
        path = self.dest / program
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(RECORDER % status)
        path.chmod(0o755)

    def calls(self, program):
        """Return the arguments of each call to a recorded program."""
        log = self.dest / 'calls'
        lines = log.read_text().splitlines() if log.exists() else []
        return [
            line.split()[1:] for line in lines if line.split()[0] == program
        ]

    def run(self, *commands):
        functions = HERE / ('real.sh' if CHECKOUT else 'stand_ins.sh')
        return subprocess.run(
            ['bash', '-c', PRELUDE + '\n'.join(commands)],
            env={
                'PATH': f'{self.dest / "bin"}:{os.environ["PATH"]}',
                'HOME': str(self.dest),
                'DEST': str(self.dest),
                'FUNCTIONS': str(functions),
                'PLUGIN_DIR': str(REPOSITORY),
                'TOP_DIR': str(self.top),
            },
            cwd=self.top,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )

    def check(self, *commands):
        result = self.run(*commands)
        if result.returncode:
            raise AssertionError(result.stdout)
        return result.stdout

    def configure(self):
        """Do everything that stack.sh does to Nova's files."""
        self.check(
            'create_nova_conf',
            'run_phase stack post-config',
            'merge_local_conf',
            'run_phase stack extra',
        )

    def option(self, filename, group, opt):
        """Read an option as Nova would, without loading config sources."""
        sections = {}
        cfg.ConfigParser(str(self.etc / filename), sections).parse()
        values = sections.get(group, {}).get(opt.name)
        return opt.type(values[-1]) if values else None
