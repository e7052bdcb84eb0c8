"""The worker's process, which `onecard serve` starts."""

import argparse
import logging
import signal
import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from onecard.pipeline.errors import JobError
from onecard.store.card import LOCAL, Limits, remembered_cards
from onecard.store.home import Home
from onecard.store.store import Store
from onecard.worker.launcher import Rack
from onecard.worker.local import LocalLauncher, LocalRack
from onecard.worker.safeguards import Safeguards
from onecard.worker.worker import Worker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path)
    parser.add_argument("--memory", type=int)
    parser.add_argument("--headroom", type=int)
    parser.add_argument("--disk-floor", type=int, required=True)
    parser.add_argument("--stall-minutes", type=float, required=True)
    parser.add_argument("--ray")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)

    home, limits = Home(arguments.home), Limits(memory=arguments.memory, headroom=arguments.headroom)
    safeguards = Safeguards(disk_floor=arguments.disk_floor, stall_minutes=arguments.stall_minutes)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # So that a cluster gets its cards back.
    with FileLock(home.lock("worker")), ExitStack() as stack:
        try:
            worker = Worker(Store(home), stack.enter_context(_rack(home, limits, arguments.ray)), safeguards)
        except JobError as error:
            sys.exit(str(error))
        signal.signal(signal.SIGTERM, lambda *_: worker.stop())
        worker.run()


def _rack(home: Home, limits: Limits, ray: str | None) -> AbstractContextManager[Rack]:
    if ray is None:
        return nullcontext(LocalRack(LocalLauncher(limits, had_gpu=LOCAL in remembered_cards(home))))
    if not find_spec("ray"):
        raise JobError('--ray needs Ray. In the checkout, run: pip install ".[server,ray]"')
    from onecard.worker.ray.rack import RayRack

    return RayRack(ray, home, limits)
