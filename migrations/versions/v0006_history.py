"""What keeps a submission quick beside a long history."""

from alembic import op
from sqlalchemy import Column, Integer

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("jobs", Column("disk_bytes", Integer))
    op.create_index("ix_jobs_owner_disk_bytes", "jobs", ["owner", "disk_bytes"])
    op.create_index("ix_jobs_place", "jobs", ["place"])
