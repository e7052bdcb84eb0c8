"""One of the cluster's machines, as the worker knows it through the gauge that it keeps running there."""

import math
import shutil
import time

from onecard.store.card import CardReading
from onecard.worker.launcher import CardLost
from onecard.worker.ray.dashboard import Dashboard, RayNode
from onecard.worker.ray.exchange import Desk, GaugeOrder, GaugeReport, Pulse

QUIET_SECONDS = 2
"""While a program reports, Ray is not asked about it."""
SILENT_SECONDS = 45
RETRY_SECONDS = 30
LEFT = "Its node is not in Ray's cluster. See what `ray status` says."


class Node:
    def __init__(self, ray: RayNode, desk: Desk, order: GaugeOrder) -> None:
        self.ray, self.desk, self.order = ray, desk, order
        self.pulse = Pulse(desk, GaugeReport)
        self.gone = False
        self._job: str | None = None
        self._fault: str | None = None
        self._tried_at = -math.inf

    @property
    def heard_from(self) -> bool:
        return bool(self._fault or self.pulse.latest())

    def tend(self, dashboard: Dashboard) -> None:
        """Start its gauge, if none is running."""
        if self.pulse.latest() and self.pulse.silence() < QUIET_SECONDS:
            self._fault = None
        elif self._job and (words := dashboard.last_words(self._job)):
            self._job, self._fault = None, words
        if not self._job and time.monotonic() > self._tried_at + RETRY_SECONDS:
            self.desk.open(self.order)
            self._job = dashboard.submit("gauge", self.desk, self.ray, gpus=self.order.cards * self.order.on_gpus)
            self._tried_at = time.monotonic()

    def reading(self, index: int) -> CardReading:
        if self.gone or self._fault:
            raise CardLost(LEFT if self.gone else self._fault)
        if not (report := self.pulse.latest()):
            raise CardLost("Its node has not reported yet. Other Ray jobs may be holding its GPUs.")
        if self.pulse.silence() > SILENT_SECONDS:
            raise CardLost("Its node has stopped reporting. Check the node, and the file system that it shares.")
        if isinstance(reading := report.cards[index], str):
            raise CardLost(reading)
        return reading

    def has_read_since(self, run: Desk) -> bool:
        """Whether its readings no longer count that run's memory, or there will be none."""
        report = self.pulse.latest()
        lost = self.gone or self._fault or self.pulse.silence() > SILENT_SECONDS
        return bool(lost or (report and run.path.name in report.after))

    def forget(self) -> None:
        """Whatever is still running there ends once it sees this."""
        self.gone = True
        shutil.rmtree(self.desk.path, ignore_errors=True)
