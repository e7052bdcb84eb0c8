"""People and their tokens. Only a token's hash is stored."""

import hashlib
import secrets
from dataclasses import dataclass

from sqlalchemy import select

from onecard.pipeline.protocol import publish
from onecard.store.database import Database
from onecard.store.drafts import write_whole
from onecard.store.errors import Conflict
from onecard.store.home import Home
from onecard.store.tables import UserRow


@dataclass(frozen=True)
class Users:
    database: Database
    home: Home

    def ensure_admin(self) -> None:
        """Make the token in `admin.token` the admin's, after writing a new one if the file is missing."""
        file = self.home.admin_token
        if not file.exists():
            write_whole(file, _new_token().encode(), publish)
        with self.database.write.begin() as session:
            session.merge(UserRow(name="admin", admin=True, token_hash=_hash(file.read_text().strip())))

    def add(self, name: str, *, admin: bool = False) -> str:
        """Returns the new user's token, which cannot be read again."""
        token = _new_token()
        with self.database.write.begin() as session:
            if session.get(UserRow, name):
                raise Conflict(f"There is already a user called {name!r}. Choose another name.")
            session.add(UserRow(name=name, admin=admin, token_hash=_hash(token)))
        return token

    def with_token(self, token: str) -> UserRow | None:
        with self.database.read() as session:
            return session.scalar(select(UserRow).where(UserRow.token_hash == _hash(token)))

    def page(self, *, after: str, limit: int) -> list[UserRow]:
        with self.database.read() as session:
            return list(
                session.scalars(select(UserRow).where(UserRow.name > after).order_by(UserRow.name).limit(limit))
            )


def _new_token() -> str:
    return f"oc_{secrets.token_urlsafe(32)}"


def _hash(token: str) -> str:
    # A token is 256 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(token.encode()).hexdigest()
