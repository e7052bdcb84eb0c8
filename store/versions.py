"""Telling that a file has changed, by its size and its time, since weights are too large to hash."""

from pathlib import Path

from onecard.pipeline.errors import JobError
from onecard.pipeline.inputs import Inputs, file_version

CHANGES_NAMED = 3

Versions = dict[str, tuple[int, int]]
"""By path."""


def model_versions(location: str, pattern: str = "*") -> Versions:
    """Hidden files and model cards are left out, as nothing loads them."""
    return {
        str(file): file_version(file)
        for file in sorted(Path(location).glob(pattern))
        if file.is_file() and not file.name.startswith(".") and file.suffix != ".md"
    }


def local_model_versions(inputs: Inputs) -> Versions:
    """A Hub model's commit says all, and its files arrive after the job has been submitted."""
    folders = [folder for name, folder in inputs.models.items() if name not in inputs.hub]
    return {path: found for folder in folders for path, found in model_versions(folder).items()}


def require_same_models(inputs: Inputs, submitted: Versions) -> None:
    """Adapters and checkpoints would load onto other weights without complaint, and mean nothing there."""
    if changed := sorted({Path(path) for path, _ in local_model_versions(inputs).items() ^ submitted.items()}):
        names = ", ".join(f"{file.parent.name}/{file.name}" for file in changed[:CHANGES_NAMED])
        raise JobError(
            f"A model's files have changed since the job was submitted: {names}. "
            "Submit the job again, or put the files back with their modification times."
        )
