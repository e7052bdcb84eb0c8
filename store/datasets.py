"""Uploaded files, kept byte for byte, and what their check found."""

import hashlib
import json
import secrets
import shutil
from dataclasses import dataclass
from typing import BinaryIO

from sqlalchemy import select

from onecard.pipeline.checks import DatasetReport
from onecard.pipeline.inputs import DataFile
from onecard.pipeline.protocol import flush_to_disk, publish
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
        with upload.path.open("rb") as content:
            dataset_id = _identify(owner, upload.name, upload.columns, content)
        row = DatasetRow(
            id=dataset_id,
            owner=owner.name,
            name=upload.name,
            bytes=upload.path.stat().st_size,
            columns=upload.columns,
            report=report,
        )
        self.home.create()  # Someone who frees disk may take the folder with its files.
        draft = self.home.datasets / f"{secrets.token_hex(8)}.partial"
        try:
            shutil.move(upload.path, draft)
            flush_to_disk(draft)  # The slow part of publishing, which need not hold up other writers.
            with self.database.write.begin() as session:
                row = session.merge(row)
                session.flush()  # A quota refuses here, before the file is kept.
                publish(draft, self.home.dataset(row.id))  # Under the lock, or a deletion could come between.
                return row
        finally:
            draft.unlink(missing_ok=True)

    def earlier(self, owner: UserRow, name: str, columns: dict[str, str], content: BinaryIO) -> DatasetRow | None:
        """The dataset that this upload repeats."""
        dataset_id = _identify(owner, name, columns, content)
        with self.database.read() as session:
            return session.get(DatasetRow, dataset_id) if self.home.dataset(dataset_id).exists() else None

    def get(self, user: UserRow, dataset_id: str) -> DatasetRow:
        with self.database.read() as session:
            row = session.get(DatasetRow, dataset_id)
        if row is None or not user.may_use(row):
            raise NotFound(f"You have no dataset {dataset_id!r}. Upload the file first, and use the id that it gets.")
        return row

    def file(self, row: DatasetRow) -> DataFile:
        path = self.home.dataset(row.id)
        if not path.exists():
            raise NotFound(f"{row.name} ({row.id}) has been removed from the server's disk. Upload it again.")
        return DataFile(path=path, name=row.name, columns=row.columns)

    def page(self, user: UserRow, *, after: str, limit: int) -> list[DatasetRow]:
        query = select(DatasetRow).where(DatasetRow.id > after).order_by(DatasetRow.id).limit(limit)
        with self.database.read() as session:
            return list(session.scalars(query if user.admin else query.where(DatasetRow.owner == user.name)))


def _identify(owner: UserRow, name: str, columns: dict[str, str], content: BinaryIO) -> str:
    digest = hashlib.sha256()
    while block := content.read(2**20):
        digest.update(block)
    content.seek(0)
    digest.update(json.dumps([owner.name, name, columns], sort_keys=True).encode())
    return f"ds-{digest.hexdigest()[:24]}"
