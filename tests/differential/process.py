"""Keeps a cloud in a process of its own, where fork() can copy it.

Nova's globals allow one cloud a process. Its databases are in memory and its
threads are green, so a forked process is a whole copy, and a cheap one.
"""

import contextlib
import gc
import os
import pickle
import traceback
import types

from oslo_db.sqlalchemy import engines


class CloudFailed(Exception):
    """With the traceback from the cloud's process."""


class Process:
    def __init__(self, cloud):
        requests, self._requests = _pipe()
        self._replies, replies = _pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                self._requests.close()  # So it ends when we do.
                # After a fork oslo.db reconnects, to an empty database.
                engines.os = types.SimpleNamespace(getpid=lambda: 0)
                _serve(cloud, requests, replies)
                cloud.doCleanups()
            finally:
                os._exit(0)
        requests.close()
        replies.close()

    def ask(self, method, *args):
        """Call a method of the cloud, or of its newest copy."""
        _send(self._requests, (method, args))
        result, error = pickle.load(self._replies)
        if error:
            raise CloudFailed(error)
        return result

    @contextlib.contextmanager
    def copy(self):
        """Whatever is asked within is forgotten afterwards."""
        self.ask('fork')
        try:
            yield
        finally:
            self.ask('exit')

    def close(self):
        _send(self._requests, ('exit', ()))
        os.waitpid(self._pid, 0)
        self._requests.close()
        self._replies.close()


def _serve(cloud, requests, replies):
    while True:
        method, args = pickle.load(requests)
        if method == 'exit':
            return
        try:
            if method == 'fork':
                reply = _serve_a_copy(cloud, requests, replies), None
            else:
                reply = getattr(cloud, method)(*args), None
        except Exception:
            reply = None, traceback.format_exc()
        _send(replies, reply)


def _serve_a_copy(cloud, requests, replies):
    gc.freeze()  # Collecting would touch, and so copy, every page.
    pid = os.fork()
    if not pid:
        try:
            _send(replies, (None, None))
            _serve(cloud, requests, replies)
        finally:
            os._exit(0)
    _, status = os.waitpid(pid, 0)
    if status:
        raise ChildProcessError(f'the copy died with status {status}')


def _pipe():
    reading, writing = os.pipe()
    return open(reading, 'rb'), open(writing, 'wb')


def _send(pipe, message):
    pickle.dump(message, pipe)
    pipe.flush()
