"""Whether the plugin enforces or only watches. SIGHUP can change that."""

from __future__ import annotations

from oslo_config import cfg
from oslo_log import log as logging

from nova_saferaces import conf

LOG = logging.getLogger(__name__)

_configured = _in_effect = conf.ENFORCE


def is_shadow() -> bool:
    """Ask once for each request, which must run in one mode to its end."""
    global _configured, _in_effect
    configured = conf.mode(cfg.CONF)
    if configured in conf.MODES:
        _in_effect = configured
    elif configured != _configured:
        # A slip in an emergency must not fail every request.
        text = '[saferaces] mode is neither shadow nor enforce; staying in %s'
        LOG.error(text, _in_effect)
    _configured = configured
    return _in_effect == conf.SHADOW


def on_reload(config: cfg.ConfigOpts, changes: object) -> None:
    """Also runs in the parent process, from which new workers inherit."""
    shown = conf.SHADOW if is_shadow() else conf.ENFORCE
    LOG.info('nova-saferaces is in %s mode', shown)
