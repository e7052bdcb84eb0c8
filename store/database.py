"""SQLite, set up so that several processes can share it and a power cut loses no commit."""

import sqlite3
import threading
from contextlib import closing
from functools import cached_property
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, PoolProxiedConnection, create_engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.orm import sessionmaker

from onecard.store.errors import Unavailable

BUSY_SECONDS = 30
PASSING_TROUBLES = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_BUSY")


class Database:
    """`with database.read() as session` is a snapshot; `with database.write.begin() as session` is the only writer."""

    def __init__(self, path: Path) -> None:
        engine = open_engine(path, foreign_keys=True)
        self.read = sessionmaker(engine)
        self.write = sessionmaker(engine.execution_options(writes=True), expire_on_commit=False)
        self._engine, self._lock = engine, threading.Lock()

    def version(self) -> int:
        """Changes with each commit, by any process. Far quicker than a query."""
        with self._lock:
            return int(self._observer.cursor().execute("PRAGMA data_version").fetchone()[0])

    @cached_property
    def _observer(self) -> PoolProxiedConnection:
        """A connection does not count its own commits, so this one makes none."""
        return self._engine.raw_connection()


def copy_database(path: Path, copy: Path) -> None:
    """As it is at one moment, even while others write to it."""
    copy.touch(mode=0o600)
    with closing(sqlite3.connect(path, timeout=BUSY_SECONDS)) as source, closing(sqlite3.connect(copy)) as target:
        source.backup(target)


def open_engine(path: Path, *, foreign_keys: bool) -> Engine:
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

    @event.listens_for(engine, "handle_error")
    def explain(context: ExceptionContext) -> None:
        error = context.original_exception
        if getattr(error, "sqlite_errorname", "").startswith(PASSING_TROUBLES):
            raise Unavailable(f"The database cannot be used now: {error}. Check the server's disk, and try again.")

    return engine
