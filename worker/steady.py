"""A launcher whose readings of the card outlast a driver that fails to answer."""

import logging

from onecard.pipeline.protocol import StageFolder
from onecard.store.card import CardReading, Holder
from onecard.worker.launcher import Launcher, StageRun

log = logging.getLogger(__name__)


class SteadyLauncher:
    def __init__(self, launcher: Launcher) -> None:
        """The first reading has nothing to stand in for it, so it must succeed."""
        self._launcher = launcher
        self._reading = launcher.probe()
        self._failing = False

    def probe(self) -> CardReading:
        try:
            self._reading, self._failing = self._launcher.probe(), False
        except Exception:
            if not self._failing:
                log.exception("The card cannot be read. Its last reading stands until it can.")
            self._failing = True
        return self._reading

    def host_holders(self) -> list[Holder]:
        return self._launcher.host_holders()

    def start(self, folder: StageFolder) -> StageRun:
        return self._launcher.start(folder)
