"""Uploaded files, kept byte for byte, and what their check found."""

import hashlib
import json
from dataclasses import dataclass

from sqlalchemy import select

from onecard.pipeline.protocol import DataFile, DatasetReport, publish
from onecard.store.database import Database
from onecard.store.errors import NotFound
from onecard.store.home import Home
from onecard.store.tables import DatasetRow, UserRow


@dataclass(frozen=True)
class Datasets:
    database: Database
    home: Home

    def add(self, owner: UserRow, upload: DataFile, report: DatasetReport) -> DatasetRow:
        """Move a checked file into the home. The same upload always gets the same id, and is kept once."""
        row = DatasetRow(
            id=_identify(owner, upload),
            owner=owner.name,
            name=upload.name,
            bytes=upload.path.stat().st_size,
            columns=upload.columns,
            report=report,
        )
        publish(upload.path, self.home.dataset(row.id))
        with self.database.write.begin() as session:
            return session.merge(row)

    def get(self, user: UserRow, dataset_id: str) -> DatasetRow:
        with self.database.read() as session:
            row = session.get(DatasetRow, dataset_id)
        if row is None or not user.may_use(row):
            raise NotFound(f"You have no dataset {dataset_id!r}. Upload the file first, and use the id that it gets.")
        return row

    def file(self, user: UserRow, dataset_id: str) -> DataFile:
        row = self.get(user, dataset_id)
        return DataFile(path=self.home.dataset(row.id), name=row.name, columns=row.columns)

    def page(self, user: UserRow, *, after: str, limit: int) -> list[DatasetRow]:
        query = select(DatasetRow).where(DatasetRow.id > after).order_by(DatasetRow.id).limit(limit)
        with self.database.read() as session:
            return list(session.scalars(query if user.admin else query.where(DatasetRow.owner == user.name)))


def _identify(owner: UserRow, upload: DataFile) -> str:
    with upload.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps([owner.name, upload.name, upload.columns], sort_keys=True).encode())
    return f"ds-{digest.hexdigest()[:24]}"
