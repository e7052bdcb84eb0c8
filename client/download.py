"""Fetching a job's artifacts. A file gets its name only once its checksum is right."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from onecard.client.errors import ClientError, Unreachable
from onecard.client.patience import Tell, patiently
from onecard.client.records import Artifact
from onecard.client.transfers import Moved

if TYPE_CHECKING:
    from onecard.client.api import Client


def download(client: "Client", job_id: str, output: Path, under: str, moved: Moved, tell: Tell) -> list[Path]:
    wanted = [
        artifact for artifact in client.artifacts(job_id) if PurePosixPath(artifact["path"]).is_relative_to(under)
    ]
    if not wanted:
        where = f" under {under!r}" if under else ""
        raise ClientError(f"{job_id} has no artifacts{where}. `onecard status {job_id}` shows which stages are done.")
    # Every file is looked at before any is fetched, so that a refusal never leaves a folder of two models' files.
    missing = [artifact for artifact in wanted if _is_missing(artifact, output)]
    done, total = 0, sum(artifact["bytes"] for artifact in missing)

    def grown_to(size: int) -> None:
        moved(done + size, total)

    for artifact in missing:
        _Fetch(client, job_id, artifact, output, grown_to).run(tell)
        done += artifact["bytes"]
    return [output / artifact["path"] for artifact in wanted]


def _is_missing(artifact: Artifact, output: Path) -> bool:
    file = output / artifact["path"]
    if not file.resolve().is_relative_to(output.resolve()):
        raise ClientError(f"{artifact['path']!r} leads out of {output}, so nothing was fetched.")
    if file.exists() and _sha256(file) != artifact["sha256"]:
        raise ClientError(f"{file} is there already, and differs. Remove it, or choose another --output.")
    return not file.exists()


@dataclass(frozen=True)
class _Fetch:
    """One file, which grows as NAME.partial through any number of breaks."""

    client: "Client"
    job_id: str
    artifact: Artifact
    output: Path
    grown_to: Callable[[int], object]

    @property
    def draft(self) -> Path:
        return self.output / f"{self.artifact['path']}.partial"

    def run(self, tell: Tell) -> None:
        self.draft.parent.mkdir(parents=True, exist_ok=True)
        # What an earlier run left may be of another job's file, so it gets a second try from the start.
        for _ in range(2 if self.draft.exists() else 1):
            while not patiently(self._fetch_more, tell):
                pass
            if _sha256(self.draft) == self.artifact["sha256"]:
                self.draft.replace(self.output / self.artifact["path"])
                return
            self.draft.unlink()
        raise ClientError(
            f"{self.artifact['path']} fails its checksum. If it fails again, the server's copy is damaged."
        )

    def _fetch_more(self) -> bool:
        """Whether it got to the end. A try that gained bytes is no failure, so each break gets patience of its own."""
        with self.draft.open("ab") as stream:
            if (start := stream.tell()) >= self.artifact["bytes"]:
                return True
            try:
                for chunk in self.client.read_artifact(self.job_id, self.artifact["path"], start=start):
                    stream.write(chunk)
                    self.grown_to(stream.tell())
            except Unreachable:
                if stream.tell() == start:
                    raise
                return False
        return True


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
