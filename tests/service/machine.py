"""A real worker and queue. The test sets the reading of the card, and stages are short programs."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil

from onecard.pipeline.memory.footprint import GIB
from onecard.pipeline.protocol import Result
from onecard.server.job_view import Viewer
from onecard.store.card import CardReading, Holder
from onecard.store.tables import UserRow
from onecard.worker.local import LocalRack, StageProcess
from onecard.worker.safeguards import Safeguards
from onecard.worker.worker import Worker
from tests.service.harness import wait_for

UNTIL_TOLD = "import os, time\nwhile not os.path.exists('end'): time.sleep(0.02)\nos.remove('end')"
SAFEGUARDS = {"disk_floor": -(2**60), "stall_minutes": 60}
"""A 7B job is let start on any disk."""


@dataclass
class Machine:
    reading: CardReading
    program: str = UNTIL_TOLD
    started: list = field(default_factory=list)

    def probe(self):
        if isinstance(reading := self.reading, Exception):
            raise reading
        return reading

    def host_holders(self):
        return [Holder(pid=7, name="editor", bytes=GIB // 2), Holder(pid=8, name="browser", bytes=9 * GIB)]

    def start(self, folder):
        run = StageProcess([sys.executable, "-Sc", self.program], folder, os.environ)
        self.started.append((folder, run, psutil.Process(run._process.pid)))
        return run

    def stage(self, number):
        """The folder of the stage that was started in this place, once it has been."""
        wait_for(lambda: len(self.started) >= number, seconds=20)
        return self.started[number - 1][0]

    def process(self, number):
        self.stage(number)
        return self.started[number - 1][2]


@contextmanager
def working(store, machine, **safeguards):
    """`machine` is one card's launcher, or a whole rack."""
    rack = machine if hasattr(machine, "launchers") else LocalRack(machine)
    worker = Worker(store, rack, Safeguards(**SAFEGUARDS | safeguards))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(worker.run)
        try:
            yield machine
        finally:
            worker.stop()
            running.result(10)


def end(folder, failure=None):
    if failure:
        folder.append_event(failure)
    else:
        folder.write_result(Result(metrics={}, artifacts=[]))
    (folder.path / "end").touch()


def view(store, job):
    return Viewer(store, UserRow(name="admin", admin=True)).view(store.jobs.get(job.id))


def held(store, job, words="memory"):
    return wait_for(lambda: words in (reason := view(store, job).waiting_for or "") and reason, seconds=20)


def error_of(store, job):
    return wait_for(lambda: view(store, job).error, seconds=20)


def notes(store, job):
    return [row.data["message"] for row in store.history.page(job.id, ["note"], after=0, limit=100)]
