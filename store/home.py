"""The one folder that holds all of a server's state.

`jobs/` and `datasets/` may each be another file system, so nothing is linked or renamed into or out of them.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

from onecard.pipeline.protocol import StageFolder


@dataclass(frozen=True)
class Home:
    path: Path

    @property
    def database(self) -> Path:
        return self.path / "onecard.db"

    @property
    def admin_token(self) -> Path:
        return self.path / "admin.token"

    @property
    def url(self) -> Path:
        """Where a running server tells clients on its own machine how to reach it."""
        return self.path / "server.url"

    @property
    def card(self) -> Path:
        return self.path / "card.json"

    @property
    def gpu(self) -> Path:
        """Readings of the cards that this home has had, other than its own CPU. Jobs wait for those to be back."""
        return self.path / "gpu.json"

    @property
    def datasets(self) -> Path:
        return self.path / "datasets"

    @property
    def jobs(self) -> Path:
        return self.path / "jobs"

    @property
    def nodes(self) -> Path:
        """Where the worker and a cluster's nodes leave word for each other: among the jobs, which they share."""
        return self.jobs / ".nodes"

    @property
    def in_transit(self) -> Path:
        """Folders on their way into a job's, and those that are being deleted."""
        return self.jobs / ".transit"

    @property
    def rewards(self) -> Path:
        """Where an admin installs reward functions."""
        return self.path / "rewards"

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    @property
    def incoming(self) -> Path:
        """Uploads that have not passed their check yet."""
        return self.path / "incoming"

    def lock(self, holder: str) -> Path:
        return self.path / f"{holder}.lock"

    def dataset(self, dataset_id: str) -> Path:
        return self.datasets / dataset_id

    def job(self, job_id: str) -> Path:
        return self.jobs / job_id

    def stage(self, job_id: str, name: str) -> StageFolder:
        return StageFolder(self.job(job_id) / name)

    def clear_drafts(self) -> None:
        """Of an API that has died."""
        for folder in (self.incoming, self.in_transit):
            shutil.rmtree(folder, ignore_errors=True)
        for draft in self.datasets.glob("*.partial"):
            draft.unlink()

    def create(self) -> None:
        """Make what is missing, readable by this user alone."""
        self.path.mkdir(parents=True, exist_ok=True)
        # A folder that already holds files may be shared on purpose, so only what is ours in it is closed.
        if not any(self.path.iterdir()):
            self.path.chmod(0o700)
        for folder in (self.datasets, self.jobs, self.in_transit, self.incoming, self.cache):
            folder.mkdir(mode=0o700, exist_ok=True)
        if not self.database.exists():
            self.database.touch(mode=0o600)
