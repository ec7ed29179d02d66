"""Every branch on how the supported releases of Nova differ.

Each asks for the feature, not for the version, so a backport changes nothing.
Whether the installed Nova is supported at all is for `seams` to say.
"""

from __future__ import annotations

import sys

from oslo_config import cfg

CONF = cfg.CONF


def is_standalone_api() -> bool:
    """Up to 31, the API can also run as a program, with no WSGI server."""
    return any(
        module in sys.modules
        for module in ('nova.cmd.api', 'nova.cmd.api_os_compute')
    )


def validates_responses() -> bool:
    """From 30, the API can check its own answers against schemas."""
    return 'response_validation' in CONF.api


def weighs_images() -> bool:
    """From 31, a weigher can compare the images of a host's servers."""
    options = CONF.filter_scheduler
    return bool(getattr(options, 'image_props_weight_multiplier', 0))
