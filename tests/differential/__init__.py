"""Runs generated histories of API calls on stock and on protected Nova."""

import tests.functional  # noqa: F401  Sets up eventlet, before all else.
