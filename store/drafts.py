"""Writing a small file so that no reader sees half of it."""

import secrets
from collections.abc import Callable
from pathlib import Path


def write_whole(file: Path, content: bytes, rename: Callable[[Path, Path], object] = Path.replace) -> None:
    """Only this user can read it. To outlast a power cut too, rename with `publish`."""
    # Two requests may write the same file at once.
    draft = file.with_suffix(f".{secrets.token_hex(4)}")
    try:
        draft.touch(mode=0o600)
        draft.write_bytes(content)
        rename(draft, file)
    finally:
        draft.unlink(missing_ok=True)
