from unittest import mock

import testtools

from nova_saferaces.probes import hosts


def host(name='a', cpus=32, ram=8192):
    plain = {'reserved': 0, 'allocation_ratio': 1.0}
    cloud = mock.Mock()
    cloud.placement.get.return_value = {
        'inventories': {
            'VCPU': {**plain, 'total': cpus, 'max_unit': 8},
            'MEMORY_MB': {**plain, 'total': ram, 'max_unit': ram},
        }
    }
    service = {'host': name, 'id': name}
    return hosts.Host(cloud, {'id': name, 'service': service})


class HostsTest(testtools.TestCase):
    def test_slots(self):
        for case, size, used, slots in [
            ('scarcest class', {'VCPU': 1, 'MEMORY_MB': 2048}, {}, 4),
            ('partly used', {'VCPU': 4}, {'VCPU': 21}, 2),
            ('overcommitted', {'VCPU': 1}, {'VCPU': 40}, 0),
            ('above max_unit', {'VCPU': 16}, {}, 0),
            ('shared disk', {'VCPU': 8, 'DISK_GB': 1}, {}, 4),
            ('pinned CPUs only', {'PCPU': 1}, {}, 0),
        ]:
            self.assertEqual(slots, host().slots(size, used), case)

    def test_alike_picks_the_commonest_size(self):
        found = hosts.alike([host('a', cpus=64), host('b'), host('c')])
        self.assertEqual(['b', 'c'], [h.name for h in found])
