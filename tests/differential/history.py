"""What a history is made of. Each part prints as the Python that makes it."""

import dataclasses

#: Name: (vCPUs, extra specs, what a server of it holds in placement).
FLAVORS = {
    'small': (1, {}, {'VCPU': 1}),
    'medium': (2, {}, {'VCPU': 2}),
    'large': (3, {}, {'VCPU': 3}),
    'fast': (1, {'aggregate_instance_extra_specs:fast': 'yes'}, {'VCPU': 1}),
    'numa': (2, {'hw:numa_nodes': '1'}, {'VCPU': 2}),
    'pinned': (2, {'hw:cpu_policy': 'dedicated'}, {'PCPU': 2}),
    'pinned-small': (1, {'hw:cpu_policy': 'dedicated'}, {'PCPU': 1}),
    'pci': (1, {'pci_passthrough:alias': 'card:1'}, {'VCPU': 1}),
    'vgpu': (1, {'resources:VGPU': '1'}, {'VCPU': 1, 'VGPU': 1}),
    'metal': (
        3,
        {
            'resources:CUSTOM_METAL': '1',
            'resources:VCPU': '0',
            'resources:MEMORY_MB': '0',
            'resources:DISK_GB': '0',
        },
        {'CUSTOM_METAL': 1},
    ),
}

#: The flavors that are used with each kind of host.
HARDWARE = {
    'plain': ('small', 'large', 'medium', 'fast'),
    'numa': ('pinned', 'numa', 'pinned-small', 'small'),
    'devices': ('pci', 'vgpu', 'medium'),
    'ironic': ('metal',),
}

#: Every cloud starts with these, empty. The values are their zones.
AGGREGATES = {'east': 'east', 'west': 'west', 'rack': None}

#: The unified limits that stand for each of Nova's own quotas.
UNIFIED_NAMES = {
    'instances': ['servers'],
    'cores': ['class:VCPU', 'class:PCPU'],
    'ram': ['class:MEMORY_MB'],
    'server_groups': ['server_groups'],
    'server_group_members': ['server_group_members'],
}


@dataclasses.dataclass
class Layout:
    """A cloud before the first call."""

    hardware: str = 'plain'
    hosts: int = 2
    cells: int = 1
    #: How quota is counted: 'legacy', 'placement' or 'unified'.
    counting: str = 'legacy'
    quota: dict = dataclasses.field(default_factory=dict)
    #: The policy of the server group 'group'.
    policy: str = 'anti-affinity'
    #: Options that differ from Nova's defaults; see `cloud.OPTIONS`.
    options: tuple = ()

    def __repr__(self):
        usual = vars(Layout())
        unusual = {k: v for k, v in vars(self).items() if v != usual[k]}
        return f'Layout({", ".join(_keywords(unusual))})'


class Call:
    """A function of `operations`, with what it acts on and its arguments.

    In an overlap, `held` is the step at which it waits for the later calls.
    """

    def __init__(self, operation, target=None, held=None, **arguments):
        self.operation = operation
        self.target = target
        self.held = held
        self.arguments = arguments

    def __repr__(self):
        words = [repr(word) for word in (self.operation, self.target) if word]
        held = {'held': self.held} if self.held else {}
        words += _keywords({**self.arguments, **held})
        return f'Call({", ".join(words)})'


class Overlap:
    """Calls that start in turn, are held, and go on in turn.

    It runs on a copy of the cloud, so it leaves nothing to later steps.
    """

    def __init__(self, *calls, last_first=False):
        self.calls = calls
        self.last_first = last_first

    def __repr__(self):
        words = list(map(repr, self.calls))
        if self.last_first:
            words.append('last_first=True')
        return f'Overlap({", ".join(words)})'


def host_of(node):
    return node.partition('-')[0]


def as_python(layout, steps):
    lines = ''.join(f'    {part!r},\n' for part in (layout, *steps))
    return f'self.replay(\n{lines})'


def _keywords(values):
    return [f'{name}={value!r}' for name, value in values.items()]
