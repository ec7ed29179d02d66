"""Our tables in Nova's API database. Times are `engine.Now` values."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

METADATA = sa.MetaData()

# Migrations run under a lease, so this table is made before them, from this
# definition, which therefore never changes.
LEASES = sa.Table(
    'saferaces_leases',
    METADATA,
    sa.Column('name', sa.String(191), primary_key=True),
    sa.Column('owner', sa.String(255), nullable=False),
    sa.Column('acquired_at', sa.BigInteger, nullable=False),
    sa.Column('expires_at', sa.BigInteger, nullable=False),
    # Makes each ownership check a real write, which Galera certifies.
    sa.Column('checks', sa.BigInteger, nullable=False),
    sa.Column('note', sa.Text),
    mysql_engine='InnoDB',
    mysql_charset='utf8',
)

CLAIMS = sa.Table(
    'saferaces_claims',
    METADATA,
    sa.Column('write_id', sa.String(32), primary_key=True),
    sa.Column('instance_uuid', sa.String(36), primary_key=True),
    sa.Column('state', sa.String(16), nullable=False),
    sa.Column('lease_name', sa.String(191), nullable=False),
    sa.Column('lease_owner', sa.String(255), nullable=False),
    sa.Column('created_at', sa.BigInteger, nullable=False),
    sa.Column('swept_at', sa.BigInteger, nullable=False),
    sa.Column('facts', sa.Text, nullable=False),
    sa.Column('answer', sa.Text().with_variant(mysql.MEDIUMTEXT(), 'mysql')),
    sa.Index('saferaces_claims_instance_idx', 'instance_uuid'),
    sa.Index('saferaces_claims_state_idx', 'state'),
    sa.Index('saferaces_claims_created_idx', 'created_at'),
    mysql_engine='InnoDB',
    mysql_charset='utf8',
)

MIRRORS = sa.Table(
    'saferaces_mirrors',
    METADATA,
    sa.Column('id', sa.String(32), primary_key=True),
    sa.Column('aggregate_uuid', sa.String(36), nullable=False),
    sa.Column('host', sa.String(255), nullable=False),
    sa.Column('created_at', sa.BigInteger, nullable=False),
    mysql_engine='InnoDB',
    mysql_charset='utf8',
)

DECISIONS = sa.Table(
    'saferaces_decisions',
    METADATA,
    sa.Column('id', sa.String(32), primary_key=True),
    sa.Column('kind', sa.String(16), nullable=False),
    # By the clock of the service, which writes the row a moment later.
    sa.Column('created_at', sa.BigInteger, nullable=False),
    sa.Column('request_id', sa.String(64), nullable=False),
    sa.Column('instance_uuid', sa.String(36), nullable=False),
    sa.Column('verdict', sa.String(191)),
    sa.Column('details', sa.Text, nullable=False),
    sa.Index('saferaces_decisions_age_idx', 'kind', 'created_at'),
    sa.Index('saferaces_decisions_instance_idx', 'instance_uuid'),
    sa.Index('saferaces_decisions_request_idx', 'request_id'),
    mysql_engine='InnoDB',
    mysql_charset='utf8',
)
#: No service is protected without these. Schema 0001 has them.
ESSENTIAL = (CLAIMS, LEASES, MIRRORS)


def try_writes(conn: sa.engine.Connection) -> None:
    """Raise if the user may not write to our tables. It changes no row."""
    for table in ESSENTIAL:
        unchanged = {column: column for column in table.c}
        nothing = sa.select(table).where(sa.false())
        conn.execute(table.insert().from_select(list(table.c), nothing))
        conn.execute(table.update().where(sa.false()).values(unchanged))
        conn.execute(table.delete().where(sa.false()))
