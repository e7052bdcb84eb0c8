"""Alembic migrations of the queue's database."""
