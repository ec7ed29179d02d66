"""A command's first contact with each service: quick, with a named cause."""

from __future__ import annotations

from nova import context as nova_context
from nova.db.api import api as api_db
from oslo_config import cfg

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces import threads
from nova_saferaces.cloud import placement as placement_api

CONF = cfg.CONF

#: Seconds to wait for a service that accepts a connection and says nothing.
PATIENCE = 20


def api_database() -> None:
    if not CONF.api_database.connection:
        read = ', '.join([*CONF.config_file, *CONF.config_dirs])
        raise errors.Failure(
            f'[api_database] connection is not set in '
            f'{read or "any file: no nova.conf was found"}; pass the '
            f"scheduler's configuration with --config-file"
        )
    try:
        threads.Call(
            PATIENCE, lambda: api_db.get_engine().connect().close()
        ).result()
    except Exception as error:
        cause = error_messages.of_database('the API database', error)
        raise errors.Failure(cause) from error


def placement() -> placement_api.Json:
    """Placement's version document, once our credentials have worked."""

    def ask() -> placement_api.Json:
        context = nova_context.get_admin_context()
        client = placement_api.Client()
        client.read(context, '/resource_providers?name=nova-saferaces')
        return client.get('/').json()['versions'][0]

    try:
        return threads.Call(placement_api.longest_wait(), ask).result()
    except Exception as error:
        raise errors.Failure(error_messages.of_placement(error)) from error
