"""Users, datasets, jobs, their stages and their events."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Integer, String, UniqueConstraint

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "users",
        Column("name", String, primary_key=True),
        Column("admin", Boolean, nullable=False),
        Column("token_hash", String, nullable=False),
        Column("created_at", Double, nullable=False),
        UniqueConstraint("token_hash", name="uq_users_token_hash"),
    )
    op.create_table(
        "datasets",
        Column("id", String, primary_key=True),
        Column("owner", String, ForeignKey("users.name", name="fk_datasets_owner"), nullable=False),
        Column("name", String, nullable=False),
        Column("bytes", Integer, nullable=False),
        Column("columns", JSON, nullable=False),
        Column("report", String, nullable=False),
        Column("created_at", Double, nullable=False),
    )
    op.create_table(
        "jobs",
        Column("number", Integer, primary_key=True),
        Column("id", String, nullable=False),
        Column("owner", String, ForeignKey("users.name", name="fk_jobs_owner"), nullable=False),
        Column("state", String, nullable=False, index=True),
        Column("spec", String, nullable=False),
        Column("inputs", String, nullable=False),
        Column("model_versions", String, nullable=False),
        Column("facts", String, nullable=False),
        Column("idempotency_key", String),
        Column("fingerprint", String, nullable=False),
        Column("error", String),
        Column("shortage", String),
        Column("created_at", Double, nullable=False),
        Column("started_at", Double),
        Column("finished_at", Double),
        UniqueConstraint("id", name="uq_jobs_id"),
        UniqueConstraint("owner", "idempotency_key", name="uq_jobs_owner_idempotency_key"),
    )
    op.create_table(
        "stages",
        Column("job_id", String, ForeignKey("jobs.id", name="fk_stages_job_id"), primary_key=True),
        Column("index", Integer, primary_key=True),
        Column("name", String, nullable=False),
        Column("kind", String, nullable=False),
        Column("step", Integer, nullable=False),
        Column("steps", Integer, nullable=False),
        Column("metrics", JSON, nullable=False),
        Column("forecast_seconds", Double, nullable=False),
        Column("card", String),
        Column("resumed_after", Integer, nullable=False),
        Column("planned_step_seconds", Double, nullable=False),
        Column("seconds_per_step", Double),
        Column("pace", Double),
        Column("events_offset", Integer, nullable=False),
        Column("result", String),
    )
    op.create_table(
        "events",
        Column("id", Integer, primary_key=True),
        Column("job_id", String, ForeignKey("jobs.id", name="fk_events_job_id"), nullable=False, index=True),
        Column("time", Double, nullable=False),
        Column("type", String, nullable=False),
        Column("stage", String),
        Column("step", Integer),
        Column("data", JSON, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_events_job_id_stage_step", "events", ["job_id", "stage", "step"])
