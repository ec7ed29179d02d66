"""nova-saferaces capacity."""

from __future__ import annotations

import argparse

from nova_saferaces import errors
from nova_saferaces.cmd import base
from nova_saferaces.cmd import simulating

_OF_A_FLAVOR = ('zone', 'image', 'group', 'project', 'boot_from_volume')


class Capacity(simulating.Simulating):
    """Say how many more servers fit, or whether a host can be drained.

    It uses the real filters, and claims nothing. Exits 0 if a server fits or
    the host can be drained, 1 if not, and 2 if it could not tell.
    """

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        question = parser.add_mutually_exclusive_group(required=True)
        question.add_argument('--flavor', help='its name or ID')
        question.add_argument(
            '--drain', metavar='HOST', help='the compute host or node to empty'
        )
        parser.add_argument('--zone', help='an availability zone')
        parser.add_argument('--image', help='its name or ID')
        parser.add_argument('--group', help="a server group's name or ID")
        parser.add_argument(
            '--project', metavar='ID', help='for hosts that are kept for some'
        )
        parser.add_argument(
            '--boot-from-volume',
            action='store_true',
            help='the servers need no root disk on their hosts',
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> base.Table:
        from nova_saferaces.tools import simulation
        from nova_saferaces.tools.capacity import drain
        from nova_saferaces.tools.capacity import fill
        from nova_saferaces.tools.capacity import specs
        from nova_saferaces.tools.capacity.answer import Row

        wishes = {name: getattr(parsed_args, name) for name in _OF_A_FLAVOR}
        if parsed_args.drain is not None and any(wishes.values()):
            raise errors.Failure(
                '--drain goes by the servers that are on the host, and '
                'takes no other options'
            )
        context = self.prepare_to_simulate()
        with self.simulating():
            nodes = self.cells.nodes()
            with simulation.host_manager(self.cells.down) as hosts:
                if parsed_args.drain is None:
                    spec = specs.for_flavor(
                        context, parsed_args.flavor, **wishes
                    )
                    answer = fill.count(
                        context, hosts, spec, len(nodes), self.progress
                    )
                else:
                    its = simulation.nodes_named(
                        parsed_args.drain,
                        nodes.values(),
                        self.cells.down.values(),
                    )
                    answer = drain.plan(
                        context, self.cells, hosts, its, self.progress
                    )
            rows = answer.rows + [
                Row('warning', 'filters', detail=each)
                for each in simulation.other_filters()
            ]
        self.found = not answer.is_yes
        if gaps := [*self.cells.down.values(), *answer.gaps]:
            self.partial('; '.join(dict.fromkeys(gaps)))
        return [name.title() for name in Row._fields], rows
