from lab.trials import duplicates
from tests.cloud import base


class DuplicatesTest(base.CloudTest):
    def test_one_server_twice_in_a_row(self):
        self.assert_holds(duplicates.in_turn)

    def test_one_server_at_once_on_two_schedulers(self):
        # Cheap, and the interleaving differs from one trial to the next.
        self.assert_holds(duplicates.at_once, trials=5 * base.TRIALS)

    @base.long_form_only
    def test_1000_servers_twice_in_a_row(self):
        self.assert_holds(duplicates.in_turn, trials=1, count=1000)

    @base.long_form_only
    def test_1000_servers_at_once_on_two_schedulers(self):
        self.assert_holds(duplicates.at_once, trials=1, count=1000)
