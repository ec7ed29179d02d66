"""Which releases of Nova are supported, and every branch on how they differ.

A branch asks for the feature and not the version, so it survives a backport.
"""

from __future__ import annotations

from importlib import metadata
import os
import sys

from oslo_config import cfg

CONF = cfg.CONF

OLDEST_SUPPORTED = 28
NEWEST_TESTED = 34


def is_newer_than_tested() -> bool:
    return _release() > NEWEST_TESTED


def too_old() -> str | None:
    if 0 < _release() < OLDEST_SUPPORTED:
        return (
            f'Nova {_release()} is older than Nova {OLDEST_SUPPORTED}, '
            f'the oldest that is supported'
        )
    return None


def _release() -> int:
    """0 if unknown, as for a build from a checkout that has no tags."""
    major = metadata.version('nova').partition('.')[0]
    return int(major) if major.isdigit() else 0


def is_standalone_api() -> bool:
    """Up to 31, the API can also run as a program, with no WSGI server."""
    return any(
        module in sys.modules
        for module in ('nova.cmd.api', 'nova.cmd.api_os_compute')
    )


def keep_concurrency_mode() -> None:
    """For a command: up to 32, importing Nova's API would choose a mode."""
    os.environ['OS_NOVA_DISABLE_EVENTLET_PATCHING'] = 'true'
    from nova import monkey_patch

    # 32 would still choose threads, and fail since oslo.service has chosen.
    monkey_patch.patch = lambda **_: None


def validates_responses() -> bool:
    """From 30, the API can check its own answers against schemas."""
    return 'response_validation' in CONF.api


def weighs_images() -> bool:
    """From 31, a weigher can compare the images of a host's servers."""
    options = CONF.filter_scheduler
    return bool(getattr(options, 'image_props_weight_multiplier', 0))
