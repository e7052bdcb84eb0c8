"""Where the names in a job lead. By the time that the pipeline sees them, all lead to this machine's disk."""

from pathlib import Path

from onecard.pipeline.hub.model_files import has_tokenizer
from onecard.pipeline.record import Record
from onecard.pipeline.spec import ApplyDelta, Job


def file_version(file: Path) -> tuple[int, int]:
    """Its size and its time, which tell that it has changed without reading it."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns


class DataFile(Record):
    path: Path
    name: str
    """The name that the user gave the file. Messages use it, and its ending says what the file holds."""
    columns: dict[str, str] = {}


class Pinned(Record):
    """A Hub model at one commit."""

    repo: str
    commit: str
    weights: dict[str, int]
    """The files to fetch before a stage starts, and their sizes. The rest came with the pinning."""


class Inputs(Record):
    datasets: dict[str, DataFile]
    models: dict[str, str]
    """An absolute folder for each of `Job.model_names()`, `Job.earlier()` and the values of `bases`."""
    bases: dict[str, str] = {}
    """For each model that is a PEFT adapter, its base's name. Bases in one folder have one name."""
    hub: dict[str, Pinned] = {}
    """The models whose folder is a snapshot in the Hugging Face cache."""
    rules: Path | None = None
    """The folder of the reward functions that an admin has installed."""

    def with_weights(self, job: Job) -> dict[str, Path]:
        """The models, without a folder that is named only for its tokenizer."""
        needed = job.model_names(tokenizer=False) | job.earlier().keys() | set(self.bases.values())
        return {name: Path(folder) for name, folder in self.models.items() if name in needed}

    def tokenizer_folder(self, job: Job, name: str) -> Path:
        """An adapter or a delta that came without a tokenizer uses its base's."""
        deltas = {stage.delta: job.model_name for stage in job.stages if isinstance(stage, ApplyDelta)}
        own, base = Path(self.models[name]), (self.bases | deltas).get(name, name)
        return own if has_tokenizer(own) else Path(self.models[base])
