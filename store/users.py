"""People, their tokens and their browsers' sessions. Of a secret, only the hash is stored."""

import hashlib
import secrets
import time
from dataclasses import dataclass

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from onecard.pipeline.protocol import publish
from onecard.store.database import Database
from onecard.store.drafts import write_whole
from onecard.store.errors import Conflict, NotFound
from onecard.store.home import Home
from onecard.store.tables import SessionRow, UserRow

FIRST_ADMIN = "admin"
"""Its token is in the home. It cannot be revoked, so a server always has an admin."""
SESSION_SECONDS = 30 * 24 * 3600
MOST_SESSIONS = 50
"""For each person. One more ends the oldest."""


@dataclass(frozen=True)
class SessionSecret:
    """Either half is useless alone."""

    cookie: str
    key: str

    @property
    def hash(self) -> str:
        return _hash(f"{self.cookie} {self.key}")


@dataclass(frozen=True)
class Users:
    database: Database
    home: Home

    def ensure_admin(self) -> None:
        """Make the token in `admin.token` the admin's, after writing a new one if the file is missing."""
        file = self.home.admin_token
        with self.database.write.begin() as session:
            if not file.exists():
                write_whole(file, _new_token().encode(), publish)
            session.merge(UserRow(name=FIRST_ADMIN, admin=True, token_hash=_hash(file.read_text().strip())))

    def replace_admin_token(self) -> str:
        """Touches only what the first schema had, so it also works before an upgrade."""
        token = _new_token()
        with self.database.write.begin() as session:
            session.execute(update(UserRow).filter_by(name=FIRST_ADMIN).values(token_hash=_hash(token)))
            # Under the lock, so that of two at once the same one wins in both places. After a crash, the file wins.
            write_whole(self.home.admin_token, token.encode(), publish)
        return token

    def add(self, name: str, *, admin: bool = False) -> str:
        """Returns the new user's token, which cannot be read again."""
        token = _new_token()
        with self.database.write.begin() as session:
            if session.get(UserRow, name):
                raise Conflict(f"There is already a user called {name!r}. Choose another name.")
            session.add(UserRow(name=name, admin=admin, token_hash=_hash(token)))
        return token

    def rotate(self, name: str, *, by: UserRow) -> str:
        """Returns a token in place of the old one. Someone who was revoked is let in again."""
        if name == FIRST_ADMIN:
            return self.replace_admin_token()
        token = _new_token()
        with self.database.write.begin() as session:
            # Or a request that was let in just before its sender was revoked could undo that.
            if not session.scalar(select(UserRow.name).filter_by(token_hash=by.token_hash)):
                raise Conflict("Your token has just been replaced or revoked. Ask an admin for a new one.")
            user = get_user(session, name)
            user.token_hash, user.revoked_at = _hash(token), None
        return token

    def revoke(self, name: str) -> None:
        """They get a token that nobody knows."""
        if name == FIRST_ADMIN:
            raise Conflict(f"{name!r} cannot be revoked, so that the server keeps an admin. Rotate its token instead.")
        with self.database.write.begin() as session:
            user = get_user(session, name)
            user.token_hash, user.revoked_at = _hash(_new_token()), user.revoked_at or time.time()

    def get(self, name: str) -> UserRow:
        with self.database.read() as session:
            return get_user(session, name)

    def with_token(self, token: str) -> UserRow | None:
        with self.database.read() as session:
            return session.scalar(select(UserRow).filter_by(token_hash=_hash(token)))

    def open_session(self, user: UserRow) -> SessionSecret:
        secret, now = SessionSecret(secrets.token_urlsafe(32), secrets.token_urlsafe(32)), time.time()
        theirs = select(SessionRow.secret_hash).filter_by(token_hash=user.token_hash)
        surplus = theirs.order_by(SessionRow.expires_at.desc()).offset(MOST_SESSIONS - 1)
        with self.database.write.begin() as session:
            session.execute(
                delete(SessionRow).where(SessionRow.secret_hash.in_(surplus) | (SessionRow.expires_at < now))
            )
            session.add(
                SessionRow(secret_hash=secret.hash, token_hash=user.token_hash, expires_at=now + SESSION_SECONDS)
            )
        return secret

    def with_session(self, secret: SessionSecret) -> UserRow | None:
        holds = (SessionRow.secret_hash == secret.hash) & (SessionRow.expires_at > time.time())
        with self.database.read() as session:
            return session.scalar(select(UserRow).where(UserRow.token_hash == SessionRow.token_hash, holds))

    def close_session(self, secret: SessionSecret) -> None:
        with self.database.write.begin() as session:
            session.execute(delete(SessionRow).filter_by(secret_hash=secret.hash))

    def page(self, *, after: str, limit: int) -> list[UserRow]:
        with self.database.read() as session:
            return list(
                session.scalars(select(UserRow).where(UserRow.name > after).order_by(UserRow.name).limit(limit))
            )


def get_user(session: Session, name: str) -> UserRow:
    if user := session.get(UserRow, name):
        return user
    raise NotFound(f"There is no user {name[:100]!r}. An admin's `onecard users` lists them.")


def _new_token() -> str:
    return f"oc_{secrets.token_urlsafe(32)}"


def _hash(token: str) -> str:
    # A token is 256 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(token.encode()).hexdigest()
