"""One attempt at a stage, as a Ray job on one node."""

import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress

from onecard.pipeline.protocol import Failed, StageFolder
from onecard.store.card import Holder
from onecard.worker.handing_over import take_back
from onecard.worker.launcher import CardLost, Outcome, Stopped
from onecard.worker.ray.dashboard import Dashboard
from onecard.worker.ray.exchange import BEAT_SECONDS, Desk, Ending, Pulse, StageOrder, StageReport, read
from onecard.worker.ray.node import QUIET_SECONDS, Node

GIVE_UP_SECONDS = 60
"""Silence cannot tell slow from dead. It need not, as a stage that is given up is fenced."""
START_SECONDS = 300
KILL_SECONDS = 5


class RayRun:
    def __init__(
        self, dashboard: Dashboard, node: Node, folder: StageFolder, order: StageOrder, survey: Callable[[], None]
    ) -> None:
        """The folder has been handed over. `survey` brings what is known of the nodes up to date."""
        self._dashboard, self._node, self._folder, self._survey = dashboard, node, folder, survey
        self._desk = Desk(node.desk.path / secrets.token_hex(8))
        self._pulse = Pulse(self._desk, StageReport)
        self._outcome: Outcome | None = None
        self._told_to_stop = False
        self._asked_at = time.monotonic()
        try:
            self._desk.open(order)
            self._job = dashboard.submit("stage", self._desk, node.ray)
        except (CardLost, OSError):
            self._close(ended=False)  # Ray may have taken the job all the same.
            survey()
            raise

    def poll(self) -> Outcome | None:
        if self._outcome:
            return self._outcome
        loss = self._loss()
        # Read second, so that a job that has ended in good order is never taken for lost.
        if ending := read(self._desk.ending, Ending):
            if self._node.has_read_since(self._desk):
                self._close(ended=True)
                self._outcome = self._folder.read_result() or ending.failure or Stopped()
        elif loss:
            self._give_up(loss)
        return self._outcome

    def holder(self) -> Holder:
        return report.holder if (report := self._pulse.latest()) else Holder(pid=0, name=None, bytes=0)

    def stop(self) -> None:
        self._told_to_stop = True
        with suppress(FileNotFoundError):
            self._desk.go.rename(self._desk.stop)

    def kill(self) -> None:
        self._told_to_stop = True
        for file in (self._desk.go, self._desk.stop):
            file.unlink(missing_ok=True)
        deadline = time.monotonic() + KILL_SECONDS
        while not self.poll() and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 5)
        if not self._outcome:
            self._give_up("It did not end when it was told to.")

    def _loss(self) -> str | None:
        if self._node.gone:
            return "The node left the cluster."
        patience = GIVE_UP_SECONDS if self._pulse.latest() else START_SECONDS
        if (silence := self._pulse.silence()) > patience:
            return f"Nothing was heard of it for {patience:g} s."
        if min(silence, time.monotonic() - self._asked_at) > QUIET_SECONDS:
            self._asked_at = time.monotonic()
            with suppress(CardLost):
                return (words := self._dashboard.last_words(self._job)) and f"Its Ray job ended: {words}"
        return None

    def _give_up(self, why: str) -> None:
        self._close(ended=False)
        with suppress(CardLost):
            self._dashboard.stop(self._job)
        self._survey()  # So that the job is not tried again on a node that has gone.
        failure = Failed(message=f"The stage was given up on {self._node.ray.name}. {why}", crashed=True)
        self._outcome = self._folder.read_result() or (Stopped() if self._told_to_stop else failure)

    def _close(self, *, ended: bool) -> None:
        shutil.rmtree(self._desk.path, ignore_errors=True)
        take_back(self._folder, ended=ended)
