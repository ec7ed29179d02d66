"""On random providers and queries, a prediction is placement's own answer."""

import json
import random
from urllib import parse
import uuid

from nova_saferaces.scheduler.fastpath import prediction
from nova_saferaces.scheduler.fastpath import providers
from tests.functional.scheduler import synthetic

CLASSES = ['VCPU', 'MEMORY_MB', 'DISK_GB', 'VGPU']
TRAITS = ['HW_CPU_X86_AVX2', 'HW_CPU_X86_SSE', 'STORAGE_DISK_SSD']


def comparable(requests):
    for each in requests:
        each['mappings'] = {k: sorted(v) for k, v in each['mappings'].items()}
    return sorted(json.dumps(each, sort_keys=True) for each in requests)


class Predictions(synthetic.Cloud):
    def setUp(self):
        super().setUp()
        self.aggregates = [self.add_aggregate([]).uuid for _ in range(3)]

    def some(self, names, odds):
        return [name for name in names if self.chance.random() < odds]

    def put(self, provider, topic, value):
        url = f'/resource_providers/{provider}'
        generation = self.placement.get(url).body['generation']
        body = {topic: value, 'resource_provider_generation': generation}
        answer = self.placement.put(f'{url}/{topic}', body, version='1.26')
        self.assertEqual(200, answer.status, answer.body)

    def add_provider(self, parent=None):
        pick = self.chance.choice
        name = str(uuid.UUID(int=self.chance.getrandbits(128), version=4))
        body = {'uuid': name, 'name': name, 'parent_provider_uuid': parent}
        self.placement.post('/resource_providers', body, version='1.20')
        inventories = {
            each: {
                'total': pick([4, 8, 16]),
                'reserved': pick([0, 0, 3]),
                'allocation_ratio': pick([1, 1, 0.5, 4]),
                'min_unit': pick([1, 1, 1, 2]),
                'max_unit': pick([4, 16, 16]),
                'step_size': pick([1, 1, 1, 2]),
            }
            for each in self.some(CLASSES, 0.4 if parent else 0.8)
        }
        self.put(name, 'inventories', inventories)
        self.put(name, 'traits', self.some(TRAITS, 0.5))
        self.put(name, 'aggregates', self.some(self.aggregates, 0.5))
        if used := dict.fromkeys(self.some(inventories, 0.4), 2):
            body = {
                'allocations': {name: {'resources': used}},
                'project_id': 'project',
                'user_id': 'user',
            }
            self.placement.put(f'/allocations/{name}', body, version='1.12')
        return name

    def traits(self):
        signs = (self.chance.choice(['', '!']) for _ in TRAITS)
        return ','.join(map(str.__add__, signs, self.some(TRAITS, 0.2)))

    def group(self, suffix, classes):
        amounts = (
            f'{c}:{self.chance.choice([1, 2, 2, 4, 6])}' for c in classes
        )
        yield f'resources{suffix}', ','.join(amounts)
        yield f'required{suffix}', self.traits()
        for sign in self.some(['', '', '!'], 0.25):
            uuids = self.chance.sample(self.aggregates, 1 if sign else 2)
            yield f'member_of{suffix}', f'{sign}in:{",".join(uuids)}'

    def query(self):
        first, *others = self.chance.sample(CLASSES, self.chance.randint(1, 3))
        pairs = [('root_required', self.traits())]
        if others and self.chance.random() < 0.4:
            pairs += self.group('_port', [others.pop()])
        pairs += self.group('', [first, *others])
        return parse.urlencode(sorted(pair for pair in pairs if pair[1]))

    def compare(self, seed, most_children):
        self.chance = random.Random(seed)
        for _ in range(8):
            tree = [self.add_provider()]
            for _ in range(self.chance.randint(0, most_children)):
                tree.append(self.add_provider(self.chance.choice(tree)))
        index, offered = self.refresh_index()._index, 0
        for _ in range(100):
            text = self.query()
            query = prediction.Query(text)
            self.assertTrue(query.is_modelled(index), text)
            requests, summaries, _ = query.answer(index.trees)
            theirs = self.placement.get(
                f'/allocation_candidates?{text}', version=providers.VERSION
            ).body
            self.assertEqual(
                comparable(theirs['allocation_requests']),
                comparable(requests),
                text,
            )
            self.assertEqual(set(theirs['provider_summaries']), set(summaries))
            offered += bool(requests)
        self.assertGreater(offered, 30)

    def test_flat_providers(self):
        self.compare(seed=1, most_children=0)

    def test_trees(self):
        self.compare(seed=2, most_children=3)

    def test_what_is_left_to_placement(self):
        self.add_host('a')
        self.add_host('pool')
        self.set_inventory('pool', DISK_GB=100)
        self.set_traits('pool', 'MISC_SHARES_VIA_AGGREGATE')
        index = self.refresh_index()._index
        usual = 'resources=VCPU:1'
        self.assertTrue(prediction.Query(usual).is_modelled(index))
        for rest in (
            ',DISK_GB:1',
            f'&in_tree={self.nodes["a"].uuid}',
            f'&member_of=in:{uuid.uuid4()}',
            '&required=in:HW_CPU_X86_AVX2,HW_CPU_X86_SSE',
            '&resources1=VCPU:1',
            '&resources1=VGPU:1&resources2=PGPU:1',
            '&resources1=VGPU:1&same_subtree=1',
            '&required1=HW_CPU_X86_AVX2',
        ):
            query = prediction.Query(usual + rest)
            self.assertFalse(query.is_modelled(index), rest)
