"""The errors that are shown to users as they are."""

import re


class JobError(Exception):
    """A job, file or model cannot be used. The message names the cause and the remedy."""


class OutOfMemory(JobError):
    """No plan is small enough for what the device has free."""


def is_out_of_memory(error: Exception) -> bool:
    """torch's allocator has a type for it. The driver, cuBLAS and the CPU's allocator have only their words."""
    said = isinstance(error, RuntimeError) and re.search("out of memory|ALLOC_FAILED|can't allocate memory", str(error))
    return bool(said) or type(error).__name__ in ("OutOfMemory", "OutOfMemoryError")
