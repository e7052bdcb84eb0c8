"""Fetching a job's artifacts. A file gets its name only once its checksum is right."""

import hashlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from onecard.client.drafts import drafting
from onecard.client.errors import ClientError
from onecard.client.records import Artifact

if TYPE_CHECKING:
    from onecard.client.api import Client


def download(client: "Client", job_id: str, output: Path, under: str = "") -> Iterator[Path]:
    """Copy the artifacts at or below `under` into `output`, by their paths in the job, and yield each file.

    Files that are there already are not fetched again, and files that differ are never overwritten.
    """
    wanted = [
        artifact for artifact in client.artifacts(job_id) if PurePosixPath(artifact["path"]).is_relative_to(under)
    ]
    if not wanted:
        where = f" under {under!r}" if under else ""
        raise ClientError(f"{job_id} has no artifacts{where}. `onecard status {job_id}` shows which stages are done.")
    for artifact in wanted:
        file = output / artifact["path"]
        if not file.resolve().is_relative_to(output.resolve()):
            raise ClientError(f"{artifact['path']!r} leads out of {output}, so it was not fetched.")
        if not file.exists():
            _fetch(client, job_id, artifact, file)
        elif _sha256(file) != artifact["sha256"]:
            raise ClientError(f"{file} is there already, and differs. Remove it, or choose another --output.")
        yield file


def _fetch(client: "Client", job_id: str, artifact: Artifact, file: Path) -> None:
    with drafting(file) as draft:
        with draft.open("wb") as stream:
            stream.writelines(client.read_artifact(job_id, artifact["path"]))
        if _sha256(draft) != artifact["sha256"]:
            raise ClientError(
                f"{artifact['path']} fails its checksum. If it fails again, the server's copy is damaged."
            )


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
