"""Importing large libraries in less time."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """What imports make lives to the end, so the collector is kept from walking it: now, later and at exit."""
    # onecard compiles nothing, and bitsandbytes would import all of torch's compiler for its CPU fallbacks.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
