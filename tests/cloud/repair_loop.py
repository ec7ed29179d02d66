"""Repairs over and over in one process, until a file appears.

Arguments: a directory for the journals, the grace period, and config files.
The command itself spends most of a short pass on importing Nova.
"""

import pathlib
import sys
import time

from nova_saferaces.cmd import base

MOST_PASSES = 600


def main(directory, grace, *config_files):
    base.load_config([f'--config-file={path}' for path in config_files])

    from nova import context

    from nova_saferaces import error_messages
    from nova_saferaces.tools.audit import cloud as clouds
    from nova_saferaces.tools.audit import full_audit
    from nova_saferaces.tools.audit import repair
    from nova_saferaces.tools.audit import repair_journal

    directory = pathlib.Path(directory)
    for number in range(MOST_PASSES):
        if (directory / 'stop').exists():
            return
        try:
            pace = clouds.Pace(lambda _: None)
            cloud = clouds.Cloud(context.get_admin_context(), int(grace), pace)
            path = str(directory / f'{number}.jsonl')
            log = repair_journal.Writer(path, lambda _: None)
            repair.Repair(cloud, log).run(full_audit.run(cloud).findings)
            print('whole', flush=True)
        except Exception as error:
            print(error_messages.describe(error), flush=True)
        time.sleep(1)


if __name__ == '__main__':
    main(*sys.argv[1:])
