"""Faults on the wire between Nova and the real placement."""

import functools

import fixtures
from keystoneauth1 import exceptions
from nova.scheduler.client import report
import requests


class PlacementWire(fixtures.Fixture):
    def _setUp(self):
        #: (method, url, status) of every call that got an answer.
        self.calls = []
        self._hooks = []
        client = report.SchedulerReportClient
        for method in ('get', 'post', 'put', 'delete'):
            call = self._through_hooks(method, getattr(client, method))
            self.useFixture(fixtures.MockPatchObject(client, method, call))

    def _through_hooks(self, method, real):
        def call(client, url, *args, **kwargs):
            send = functools.partial(real, client, url, *args, **kwargs)
            for matches, hook in list(self._hooks):
                if matches(method, url):
                    send = functools.partial(hook, send)
            response = send()
            self.calls.append((method, url, response.status_code))
            return response

        return call

    def on(self, matches, hook):
        """Have `hook(send)` make each call that `matches(method, url)`."""
        self._hooks.append((matches, hook))

    def heal(self):
        self._hooks.clear()

    def count(self, matches):
        return sum(matches(method, url) for method, url, _ in self.calls)

    def conflicts(self):
        return sum(
            is_claim(method, url) and status == 409
            for method, url, status in self.calls
        )


def anything(method, url):
    return True


def is_claim(method, url):
    return method in ('post', 'put') and url.startswith('/allocations')


def is_search(method, url):
    return url.startswith('/allocation_candidates')


def down(send):
    raise exceptions.ConnectFailure('connection refused')


def unwell(send):
    response = requests.Response()
    response.status_code = 503
    return response


def conflict(send):
    response = requests.Response()
    response.status_code = 409
    response._content = (
        b'{"errors": [{"code": "placement.concurrent_update",'
        b' "detail": "consumer generation conflict"}]}'
    )
    return response


def busy(send):
    response = requests.Response()
    response.status_code = 409
    response._content = (
        b'{"errors": [{"code": "placement.concurrent_update"}]}'
    )
    return response


def lose_reply(send):
    send()
    raise exceptions.ConnectFailure('connection reset')


def once(hook, skip=0):
    calls = iter(range(10**9))
    return lambda send: hook(send) if next(calls) == skip else send()
