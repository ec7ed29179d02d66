import types

import testtools

from nova_saferaces.scheduler.fastpath import past_offers


def queries(text):
    return [types.SimpleNamespace(to_querystring=lambda: text)]


class PastOffersTest(testtools.TestCase):
    def test_amounts_do_not_matter_and_all_else_does(self):
        past = past_offers.PastOffers()
        past.note(queries('member_of=x&resources=VCPU%3A1'), 'ab')

        self.assertEqual(
            {'a', 'b'}, past.like(queries('member_of=x&resources=VCPU%3A2'))
        )
        self.assertFalse(past.like(queries('member_of=y&resources=VCPU%3A1')))

    def test_the_oldest_of_many_kinds_are_forgotten(self):
        past = past_offers.PastOffers()
        for number in range(1000):
            past.note(queries(f'in_tree={number}'), 'a')

        self.assertFalse(past.like(queries('in_tree=0')))
        self.assertEqual({'a'}, past.like(queries('in_tree=999')))
