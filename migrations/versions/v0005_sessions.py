"""Browsers that have signed in."""

from alembic import op
from sqlalchemy import Column, Double, String

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "sessions",
        Column("secret_hash", String, primary_key=True),
        Column("token_hash", String, nullable=False),
        Column("expires_at", Double, nullable=False),
    )
