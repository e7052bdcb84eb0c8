"""Watches the cards and the queue, and gives each job that gets a card a thread to see it through."""

import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from onecard.store.errors import Unavailable
from onecard.store.store import Store
from onecard.worker.card_watch import RackWatch
from onecard.worker.launcher import Rack
from onecard.worker.runner import Runner, Shutdown, collect, failing_alone
from onecard.worker.safeguards import Safeguards
from onecard.worker.seat import Tenancy
from onecard.worker.turns import Turns

POLL_SECONDS = 0.2
UNAVAILABLE_SECONDS = 2
MOST_THREADS = 10_000
"""The pool starts one only when it needs one."""

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, store: Store, rack: Rack, safeguards: Safeguards) -> None:
        self._store, self._rack, self._safeguards = store, rack, safeguards
        self._watch = RackWatch(store.home, rack)
        self._turns = Turns(store, self._watch, safeguards.disk_floor)
        self._shutdown = Shutdown()
        self._runners: dict[Tenancy, Future[None]] = {}
        self._card_left = threading.Event()

    def run(self) -> None:
        """Work until `stop`. The caller makes sure that this is the home's only worker."""
        with ThreadPoolExecutor(MOST_THREADS) as pool:
            try:
                while not self._shutdown.begun or self._runners:
                    self._card_left.clear()
                    self._watch.refresh()
                    self._go_on(pool)
                    self._card_left.wait(POLL_SECONDS)
            finally:
                self.stop()
        self._turns.close()

    def stop(self) -> None:
        """Have each running stage save a checkpoint, put its job back in the queue, and return from `run`."""
        self._shutdown.begin()

    def _go_on(self, pool: ThreadPoolExecutor) -> None:
        try:
            self._reap()
            if not self._shutdown.begun and self._recover():
                try:
                    self._turns.review()
                finally:
                    self._start_runners(pool)
        except Unavailable as error:
            log.warning("%s", error)
            time.sleep(UNAVAILABLE_SECONDS)

    def _reap(self) -> None:
        for tenancy in [tenancy for tenancy, runner in self._runners.items() if runner.done()]:
            tenancy.over = True
            self._runners.pop(tenancy).result()

    def _start_runners(self, pool: ThreadPoolExecutor) -> None:
        for seat in self._turns.seats():
            if (tenancy := seat.tenancy) and not tenancy.over and tenancy not in self._runners:
                runner = Runner(self._store, self._turns, seat, tenancy, self._shutdown, self._safeguards.stall_minutes)
                self._runners[tenancy] = pool.submit(runner.run)
                self._runners[tenancy].add_done_callback(lambda _: self._card_left.set())

    def _recover(self) -> bool:
        """Whether every running job has a runner. One is left without by a death, or by a database that failed."""
        followed = {tenancy.job.id for tenancy in self._runners}
        for job in (self._store.jobs.get(job_id) for job_id in self._store.jobs.on_card() if job_id not in followed):
            with failing_alone(self._store, job):
                # A stage ends itself when its worker dies, unless it is stuck or on another machine.
                if not all(self._rack.fence(self._store.home.stage(job.id, stage.name)) for stage in job.stages):
                    return False
                for stage in job.stages:
                    collect(self._store, job, stage)
                self._store.jobs.apply(job.id, "release")
        return True
