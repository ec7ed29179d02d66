"""nova-saferaces db sync."""

from __future__ import annotations

import argparse

from nova_saferaces import errors
from nova_saferaces.cmd import base


class Sync(base.Command):
    """Create or upgrade the plugin's tables in Nova's API database."""

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        from nova_saferaces.db import schema
        from nova_saferaces.tools import connectivity

        connectivity.api_database()
        try:
            recreated = schema.upgrade()
        except errors.SchemaNotReady as error:
            raise errors.Failure(str(error)) from error
        for name in recreated:
            self.say(f'Recreated {name}, which was missing.')
        self.app.stdout.write(
            f'The tables are at version {schema.version()}.\n'
        )
