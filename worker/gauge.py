"""Reads the card in a process of its own, which answers each line on its stdin with a reading or with a fault.

A process keeps the driver's library that it first loaded. It would not notice that a driver's update has broken every
new process, nor that the driver has been mended. And a call into a faulty driver may never return.
"""

import ctypes
import json
import multiprocessing
import select
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict

import pynvml

from onecard.pipeline.environment import offline_environment
from onecard.pipeline.errors import JobError
from onecard.store.card import CardReading, Limits
from onecard.worker.devices import Gpu, find_device
from onecard.worker.launcher import CardLost

ANSWER_SECONDS = 30


class Gauge:
    def __init__(self, limits: Limits, gpu: str | None = None) -> None:
        """`gpu` takes the place of CUDA_VISIBLE_DEVICES."""
        self._choice = {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}
        self._command = [sys.executable, "-P", "-m", "onecard.worker.gauge", json.dumps(asdict(limits))]
        self._process: subprocess.Popen[bytes] | None = None

    def read(self) -> CardReading:
        answer = self._ask()
        if answer.startswith("{"):
            return CardReading.model_validate_json(answer)
        self.close()
        raise CardLost(answer or "The NVIDIA driver gives no answer. See what `nvidia-smi` says.")

    def close(self) -> None:
        """Let go of the driver. The next reading is a new process's."""
        if self._process:
            self._process.kill()
            # One that is stuck in the driver is kept, so that such processes do not pile up.
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=1)
                self._process = None

    def _start(self) -> "subprocess.Popen[bytes]":
        environment = offline_environment() | self._choice
        return subprocess.Popen(
            self._command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )

    def _ask(self) -> str:
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            if not process.stdin.closed:
                process.stdin.write(b"\n")
                if select.select([process.stdout], [], [], ANSWER_SECONDS)[0]:
                    return str(process.stdout.readline().decode().strip())
        return ""


def _start_cuda() -> None:
    """This makes no context, so it needs none of the card's memory. Without the library, torch will say more."""
    with suppress(OSError):
        sys.exit(int(ctypes.CDLL("libcuda.so.1").cuInit(0) != 0))


def _require_cuda() -> None:
    """After a suspend or a fault, NVML may answer while CUDA does not. A child tries, since CUDA never lets go."""
    trial = multiprocessing.get_context("fork").Process(target=_start_cuda)
    trial.start()
    trial.join()
    if trial.exitcode:
        raise JobError("The NVIDIA driver answers, but CUDA cannot start. Reload nvidia_uvm, or restart the machine.")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C to `onecard run` comes here too.
    limits = Limits(**json.loads(sys.argv[1]))
    try:
        if isinstance(device := find_device(), Gpu):
            _require_cuda()
        for _ in sys.stdin:
            print(device.read(limits).model_dump_json(), flush=True)
    except JobError as error:
        print(error)
    except pynvml.NVMLError as error:
        print(f"The NVIDIA driver cannot read the card: {error}. See what `nvidia-smi` says.")


if __name__ == "__main__":
    main()
