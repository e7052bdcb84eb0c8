"""The launcher that runs each stage as a process on this machine."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from onecard.pipeline.protocol import EXIT_STOPPED, Failed, StageFolder
from onecard.store.card import CardReading, Holder, Limits
from onecard.worker.devices import find_device, host_holders
from onecard.worker.launcher import Outcome, Stopped

LOG_TAIL_BYTES = 1000


class LocalLauncher:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._device = find_device()

    def probe(self) -> CardReading:
        return self._device.read(self._limits)

    def host_holders(self) -> list[Holder]:
        return host_holders()

    def start(self, folder: StageFolder) -> "StageProcess":
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": self._device.cuda_visible_devices, "PYTHONUNBUFFERED": "1"}
        environment.pop("ONECARD_TOKEN", None)
        command = [sys.executable, "-m", "onecard.pipeline.run_stage", str(folder.path), "--lifeline"]
        return StageProcess(command, folder, environment)


class StageProcess:
    """A stage in a process group of its own. Its stdin is a lifeline: if this process dies, the stage ends itself."""

    def __init__(self, command: Sequence[str], folder: StageFolder, environment: Mapping[str, str]) -> None:
        self._folder = folder
        self._started_at = time.time()
        self._told_to_stop = False
        with folder.log.open("ab") as log:
            self._process = subprocess.Popen(
                command,
                cwd=folder.path,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def poll(self) -> Outcome | None:
        status = self._process.poll()
        if status is None:
            return None
        self._end_group()
        if result := self._folder.read_result():
            return result
        if failure := self._own_failure():
            return failure
        if status == EXIT_STOPPED or (self._told_to_stop and status < 0):
            return Stopped()
        return Failed(message=f"{_explain(status)}\n{self._log_tail()}".strip())

    def stop(self) -> None:
        if not self._told_to_stop:
            self._told_to_stop = True
            self._process.terminate()

    def kill(self) -> None:
        self._told_to_stop = True
        self._end_group()

    def _end_group(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()

    def _own_failure(self) -> Failed | None:
        """The file also holds the failures of earlier attempts."""
        events, _ = self._folder.read_events()
        return next((event for event in events if isinstance(event, Failed) and event.time >= self._started_at), None)

    def _log_tail(self) -> str:
        with self._folder.log.open("rb") as log:
            log.seek(max(0, self._folder.log.stat().st_size - LOG_TAIL_BYTES))
            tail = log.read().decode(errors="replace").strip()
        return tail and f"Its log ends:\n{tail}"


def _explain(status: int) -> str:
    if status == -signal.SIGKILL:
        return "The stage was killed (SIGKILL), which most often means that the machine ran out of memory."
    if status < 0:
        return f"The stage died of signal {-status} ({signal.strsignal(-status)})."
    return f"The stage exited with status {status} and left no result."
