"""Writing a file so that it has its name only once it is whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def drafting(file: Path) -> Iterator[Path]:
    """Yields where to write. If the block raises, nothing is left."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f"{file.name}.partial")
    try:
        yield draft
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
