"""Where a model's name leads: to a folder that the admin has offered, or to the Hub, and nowhere else."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from onecard.pipeline.errors import JobError

HUB_ID = re.compile(r"(?!.*\.\.)(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def resolve_model(name: str, folders: Sequence[Path]) -> str:
    """`folders` are absolute. Links inside them are the admin's own, and are followed."""
    for folder in folders:
        path = Path(os.path.normpath(folder / name))
        if path.is_relative_to(folder) and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a long name.
            return str(path)
    if HUB_ID.fullmatch(name):
        return name
    raise JobError(
        f"The model {name!r} is neither a Hub id, such as 'lmsys/vicuna-7b-v1.5', nor a folder under a --models folder."
    )
