"""Counts what really ran, since generation could starve an operation."""

import collections


class Tally:
    def __init__(self):
        self.counts = collections.defaultdict(collections.Counter)

    def count(self, heading, name):
        self.counts[heading][name] += 1

    def count_cloud(self, layout):
        self.count('other', 'histories')
        for name in (
            f'{layout.hardware} hosts',
            f'{layout.counting} quota',
            f'{layout.cells} cells',
            *layout.options,
        ):
            self.count('clouds', name)

    def __str__(self):
        return '\n'.join(
            f'  {heading}: '
            + ', '.join(f'{name} {n}' for name, n in sorted(counts.items()))
            for heading, counts in sorted(self.counts.items())
        )
