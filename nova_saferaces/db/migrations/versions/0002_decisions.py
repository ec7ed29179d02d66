"""Create the record of scheduling decisions."""

from alembic import op
import sqlalchemy as sa

revision = '0002'
down_revision = '0001'


def upgrade() -> None:
    decisions = sa.Table(
        'saferaces_decisions',
        sa.MetaData(),
        sa.Column('id', sa.String(32), primary_key=True),
        sa.Column('kind', sa.String(16), nullable=False),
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
    for part in (decisions, *decisions.indexes):
        part.create(op.get_bind(), checkfirst=True)
