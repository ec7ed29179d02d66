import testtools

from nova_saferaces import error_messages


class CallTest(testtools.TestCase):
    def test_only_the_path_and_the_cause_are_kept(self):
        self.assertEqual(
            'No way to http://p/candidates: [Errno 111] Connection refused',
            error_messages.of_call(
                'No way to http://p/candidates?limit=9&resources=VCPU%3A1: '
                "HTTPConnectionPool(host='p'): tried /candidates?limit=9 "
                "(Error('<object at 0x7>: [Errno 111] Connection refused'))"
            ),
        )
