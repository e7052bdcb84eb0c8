"""A stage as a process: `python -m onecard.pipeline.run_stage FOLDER [--lifeline]`."""

import argparse
import ctypes
import faulthandler
import os
import signal
import sys
import threading
from pathlib import Path

from filelock import FileLock

from onecard.pipeline.errors import JobError, is_out_of_memory
from onecard.pipeline.full_disk import is_disk_full
from onecard.pipeline.imports import lasting_imports
from onecard.pipeline.protocol import EXIT_GAVE_WAY, EXIT_STOPPED, Failed, GaveWay, StageFolder
from onecard.pipeline.stopping import Stop, Stopped

ENVIRONMENT = {
    # The phases ask for the same bytes in very different sizes, which fixed segments would fragment.
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # A CPU's logits are fresh memory in every pass, and small pages cost a fifth of a step in faults.
    "THP_MEM_ALLOC_ENABLE": "1",
    # oneDNN, and torch's wrapper of it, would each keep 1,024 kernels: over a GiB, as every pass has its own length.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32",
    "LRU_CACHE_CAPACITY": "32",
}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """For a CPU, as torch does for a GPU. glibc would give each pass's pages back, and the next would fault them in."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_TRIM_THRESHOLD, -1)
    mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # The most that it allows.


def _die_with_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def _run(folder: StageFolder, stop: Stop) -> int:
    try:
        order = folder.read_order()
        if order.card.device == "cpu":
            keep_freed_memory()
        # Imported here: torch reads the environment as it loads, and takes seconds in which a signal may come.
        with lasting_imports():
            from onecard.pipeline.stages.context import Context
            from onecard.pipeline.stages.kinds import run

        run(Context(order, folder, stop))
    except Stopped:
        return EXIT_STOPPED
    except GaveWay:
        return EXIT_GAVE_WAY
    except Exception as error:
        folder.tidy()  # On a full disk, this makes room for the event.
        folder.append_event(_failure(error))
        raise
    return 0


def _failure(error: Exception) -> Failed:
    if is_disk_full(error):
        return Failed(message="The disk is full. `onecard usage` shows what can be deleted.", crashed=True)
    if isinstance(error, MemoryError):
        return Failed(message="The machine ran out of memory. Close other programs.", crashed=True)
    if isinstance(error, JobError):
        return Failed(message=str(error), out_of_memory=is_out_of_memory(error))
    return Failed(message=f"{type(error).__name__}: {error}", out_of_memory=is_out_of_memory(error), crashed=True)


def main() -> int:
    parser = argparse.ArgumentParser(description="Run the stage that a folder's order.json describes.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lifeline", action="store_true", help="kill this process group when stdin closes")
    arguments = parser.parse_args()
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    faulthandler.enable()  # So that the log says where a native library crashed.
    stop = Stop()
    signal.signal(signal.SIGTERM, stop.handle_signal)
    if arguments.lifeline:
        threading.Thread(target=_die_with_launcher, daemon=True).start()
    folder = StageFolder(arguments.folder.resolve())
    with FileLock(folder.path / "stage.lock"):
        return _run(folder, stop)


if __name__ == "__main__":
    sys.exit(main())
