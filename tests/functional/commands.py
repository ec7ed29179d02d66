"""Runs nova-saferaces against the cloud that is in this process."""

import collections
import contextlib
import io
import json
import logging
from unittest import mock

from nova_saferaces.cmd import base
from nova_saferaces.cmd import main

Result = collections.namedtuple('Result', 'code rows errors')


def run(*arguments):
    code, out, errors = run_for_text(*arguments, '--format=json')
    return Result(code, json.loads(out or '[]'), errors)


def sync():
    code, out, errors = run_for_text('db', 'sync')
    return Result(code, out.splitlines(), errors)


def run_for_text(*arguments):
    out, errors = io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(base, 'load_config'))
        handlers = list(logging.root.handlers)
        stack.enter_context(
            mock.patch.object(logging.root, 'handlers', handlers)
        )
        stack.callback(logging.root.setLevel, logging.root.level)
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(errors))
        code = main.main(['--quiet', *arguments])
    return code, out.getvalue(), errors.getvalue().splitlines()
