"""Several cards: which one a job has, a reservation is on, and the webhook has been told is lost."""

from alembic import op
from sqlalchemy import JSON, Column, Double, String

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("jobs", Column("card", String))
    op.add_column("jobs", Column("turn_seconds", Double, nullable=False, server_default="0"))
    op.add_column("reservations", Column("card", String, nullable=False, server_default="local"))
    op.add_column("webhook", Column("cards_lost", JSON, nullable=False, server_default="[]"))
    op.execute("UPDATE webhook SET cards_lost = '[\"local\"]' WHERE card_lost")
    with op.batch_alter_table("webhook") as webhook:
        webhook.drop_column("card_lost")
