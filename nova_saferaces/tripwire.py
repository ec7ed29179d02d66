"""A SQLAlchemy plugin whose only job is to be missing with the package.

A source whose driver is not installed stops Nova only if it logs its options.
With `[api_database] connection_parameters = plugin=saferaces`, Nova cannot
open its API database without this package, and so cannot start unprotected.
"""

from __future__ import annotations

from sqlalchemy import engine


class Tripwire(engine.CreateEnginePlugin):
    def update_url(self, url: engine.URL) -> engine.URL:
        return url
