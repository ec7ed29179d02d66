"""Create the claim journal and the list of unfinished mirrors.

Revisions are numbered, and each only adds: the previous release must run on
the result. MySQL cannot roll DDL back, so each step may also run twice.
"""

from alembic import op
import sqlalchemy as sa
from sqlalchemy.dialects import mysql

revision = '0001'
down_revision = None


def upgrade() -> None:
    metadata = sa.MetaData()
    claims = sa.Table(
        'saferaces_claims',
        metadata,
        sa.Column('write_id', sa.String(32), primary_key=True),
        sa.Column('instance_uuid', sa.String(36), primary_key=True),
        sa.Column('state', sa.String(16), nullable=False),
        sa.Column('lease_name', sa.String(191), nullable=False),
        sa.Column('lease_owner', sa.String(255), nullable=False),
        sa.Column('created_at', sa.BigInteger, nullable=False),
        sa.Column('swept_at', sa.BigInteger, nullable=False),
        sa.Column('facts', sa.Text, nullable=False),
        sa.Column(
            'answer', sa.Text().with_variant(mysql.MEDIUMTEXT(), 'mysql')
        ),
        sa.Index('saferaces_claims_instance_idx', 'instance_uuid'),
        sa.Index('saferaces_claims_state_idx', 'state'),
        sa.Index('saferaces_claims_created_idx', 'created_at'),
        mysql_engine='InnoDB',
        mysql_charset='utf8',
    )
    sa.Table(
        'saferaces_mirrors',
        metadata,
        sa.Column('id', sa.String(32), primary_key=True),
        sa.Column('aggregate_uuid', sa.String(36), nullable=False),
        sa.Column('host', sa.String(255), nullable=False),
        sa.Column('created_at', sa.BigInteger, nullable=False),
        mysql_engine='InnoDB',
        mysql_charset='utf8',
    )
    metadata.create_all(op.get_bind(), checkfirst=True)
    for index in claims.indexes:
        index.create(op.get_bind(), checkfirst=True)
