"""The launcher that runs each stage as a process on this machine."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from onecard.pipeline.environment import offline_environment
from onecard.pipeline.protocol import EXIT_GAVE_WAY, EXIT_STOPPED, Failed, StageFolder
from onecard.store.card import LOCAL, CardReading, Holder, Limits
from onecard.worker.devices import Cpu, gpus_hidden, host_holders
from onecard.worker.gauge import Gauge
from onecard.worker.handing_over import take_back
from onecard.worker.launcher import CardLost, Launcher, Outcome, Stopped

LOG_TAIL_BYTES = 1000
MARK = "ONECARD_STAGE"
"""In the environment of a stage and of all that it starts, even what leaves its process group. It names the folder."""
STAGE = sys.executable, "-m", "onecard.pipeline.run_stage"
KERNEL_COUNTERS = Path("/proc/vmstat")


class LocalLauncher:
    def __init__(self, limits: Limits, *, had_gpu: bool = False, program: Sequence[str] = STAGE) -> None:
        """It keeps to the kind of device that it first finds, or that an earlier one had."""
        self._limits, self._gauge, self._program = limits, Gauge(limits), program
        self._had_gpu, self._on_cpu = had_gpu, gpus_hidden() and not had_gpu
        self._uuid = ""
        self._stage: StageProcess | None = None

    def probe(self) -> CardReading:
        if self._on_cpu:
            return Cpu().read(self._limits)
        if self._stage and self._stage.ended:
            self._stage = None
            self._gauge.close()  # The driver may be why it ended.
        reading = self._gauge.read()
        if reading.device == "cpu":
            self._gauge.close()
            if self._had_gpu:
                raise CardLost(
                    "This server has had a GPU, and sees none now. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES. "
                    "To move to the CPU, stop the server and delete gpu.json from its home."
                )
        self._had_gpu, self._on_cpu, self._uuid = reading.device == "cuda", reading.device == "cpu", reading.uuid
        return reading

    def host_holders(self) -> list[Holder]:
        return host_holders()

    def start(self, folder: StageFolder) -> "StageProcess":
        self._stage = start_stage(self._program, folder, self._uuid)
        return self._stage


@dataclass(frozen=True)
class LocalRack:
    launcher: Launcher

    def launchers(self) -> Mapping[str, Launcher]:
        return {LOCAL: self.launcher}

    def fence(self, folder: StageFolder) -> bool:
        take_back(folder)  # The last server may have used a cluster.
        return fence(folder)


def start_stage(program: Sequence[str], folder: StageFolder, gpu_uuid: str) -> "StageProcess":
    environment = offline_environment() | {"CUDA_VISIBLE_DEVICES": gpu_uuid, "PYTHONUNBUFFERED": "1"}
    return StageProcess([*program, str(folder.path), "--lifeline"], folder, environment)


def fence(folder: StageFolder) -> bool:
    """Kill every process of this folder's stage. True if there was none left to kill."""
    everyone = psutil.process_iter(["environ"])
    marked = [process.pid for process in everyone if (process.info["environ"] or {}).get(MARK) == str(folder.path)]
    for pid in marked:
        with suppress(ProcessLookupError):
            os.killpg(os.getpgid(pid), signal.SIGKILL)
    return not marked


class StageProcess:
    """A stage in a process group of its own. Its stdin is a lifeline: if this process dies, the stage ends itself."""

    def __init__(self, command: Sequence[str], folder: StageFolder, environment: Mapping[str, str]) -> None:
        self._folder = folder
        self._told_to_stop = False
        # The files also hold what earlier attempts wrote.
        self._events_before = folder.events.stat().st_size if folder.events.exists() else 0
        self._oom_kills_before = _oom_kills()
        with folder.log.open("ab") as log:
            self._log_before = log.tell()
            self._process = subprocess.Popen(
                command,
                cwd=folder.path,
                env={**environment, MARK: str(folder.path)},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        # When memory runs out, the kernel takes the stage, and spares the service and people's own programs.
        with suppress(OSError):
            Path(f"/proc/{self._process.pid}/oom_score_adj").write_text("1000")

    @property
    def ended(self) -> bool:
        return self._process.returncode is not None

    def poll(self) -> Outcome | None:
        status = self._process.poll()
        if status is None or not self._end_all():
            return None
        assert self._process.stdin
        self._process.stdin.close()
        if result := self._folder.read_result():
            return result
        events, _ = self._folder.read_events(self._events_before)
        if failure := next((event for event in events if isinstance(event, Failed)), None):
            return failure
        if status == EXIT_GAVE_WAY or (self._told_to_stop and (status == EXIT_STOPPED or status < 0)):
            return Stopped()
        return Failed(message=f"{self._explain(status)}\n{self._log_tail()}".strip(), crashed=True)

    def holder(self) -> Holder:
        with suppress(psutil.NoSuchProcess):
            memory = psutil.Process(self._process.pid).memory_info()
            return Holder(pid=self._process.pid, name=None, bytes=memory.rss - memory.shared)
        return Holder(pid=self._process.pid, name=None, bytes=0)

    def stop(self) -> None:
        if not self._told_to_stop:
            self._told_to_stop = True
            self._process.terminate()

    def kill(self) -> None:
        self._told_to_stop = True
        self._end_all()
        with suppress(subprocess.TimeoutExpired):  # A process that is inside a faulty driver does not die.
            self._process.wait(5)

    def _end_all(self) -> bool:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        return fence(self._folder)

    def _explain(self, status: int) -> str:
        if status == -signal.SIGKILL and _oom_kills() > self._oom_kills_before:
            return "The machine ran out of memory, and the kernel killed the stage. Close other programs."
        if status in (-signal.SIGKILL, -signal.SIGTERM, EXIT_STOPPED):
            name = "SIGKILL" if status == -signal.SIGKILL else "SIGTERM"
            return f"Something sent the stage {name}: a person, or a program that frees memory, such as systemd-oomd."
        if status < 0:
            return f"The stage died of signal {-status} ({signal.strsignal(-status)})."
        return f"The stage exited with status {status} and left no result."

    def _log_tail(self) -> str:
        with self._folder.log.open("rb") as log:
            log.seek(max(self._log_before, self._folder.log.stat().st_size - LOG_TAIL_BYTES))
            tail = log.read().decode(errors="replace").strip()
        return tail and f"Its log ends:\n{tail}"


def _oom_kills() -> int:
    """Since the machine started, in containers too."""
    lines = KERNEL_COUNTERS.read_text().splitlines() if KERNEL_COUNTERS.exists() else []
    return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))
