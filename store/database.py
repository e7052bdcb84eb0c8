"""SQLite, set up so that several processes can share it and a power cut loses no commit."""

import sqlite3
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.orm import sessionmaker

BUSY_SECONDS = 30


class Database:
    """`with database.read() as session` is a snapshot; `with database.write.begin() as session` is the only writer."""

    def __init__(self, path: Path) -> None:
        engine = _engine(path, foreign_keys=True)
        self.read = sessionmaker(engine)
        self.write = sessionmaker(engine.execution_options(writes=True), expire_on_commit=False)


def upgrade(path: Path) -> None:
    """Create the database, or bring it up to this version, in one transaction."""
    # With foreign keys on, a migration that rebuilds a table deletes the rows that cascade from it.
    engine = _engine(path, foreign_keys=False)
    with engine.execution_options(writes=True).begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "onecard.migrations:")
        command.upgrade(config, "head")
    engine.dispose()


def _engine(path: Path, *, foreign_keys: bool) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        # Left to itself, sqlite3 begins a transaction at its first write, after the reads that led to it.
        connect_args={"isolation_level": None, "timeout": BUSY_SECONDS},
        max_overflow=-1,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.executescript(
            f"PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys={foreign_keys:d};"
        )

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")

    return engine
