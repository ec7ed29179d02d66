"""nova-saferaces db sync."""

from __future__ import annotations

import argparse

from nova_saferaces.cmd import base


class Sync(base.Command):
    """Create or upgrade the plugin's tables in Nova's API database."""

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        from nova_saferaces import causes
        from nova_saferaces import reach
        from nova_saferaces.db import schema

        reach.api_database()
        try:
            recreated = schema.upgrade()
        except schema.NotReady as error:
            raise causes.Failure(str(error)) from error
        for name in recreated:
            self.say(f'Recreated {name}, which was missing.')
        self.app.stdout.write(
            f'The tables are at version {schema.version()}.\n'
        )
