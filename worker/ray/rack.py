"""A Ray cluster's GPUs as cards, each with a launcher."""

import logging
import secrets
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Self

import psutil

from onecard.pipeline.errors import JobError
from onecard.pipeline.protocol import StageFolder
from onecard.store.card import LOCAL, CardReading, Holder, Limits, remembered_cards
from onecard.store.home import Home
from onecard.worker.handing_over import hand_over, take_back
from onecard.worker.launcher import CardLost
from onecard.worker.local import STAGE, fence
from onecard.worker.ray.dashboard import CPU_SLOT, Dashboard, RayNode
from onecard.worker.ray.exchange import BEAT_SECONDS, Desk, GaugeOrder, StageOrder
from onecard.worker.ray.node import LEFT, Node
from onecard.worker.ray.run import RayRun

SURVEY_SECONDS = 2
FIRST_REPORT_SECONDS = 120
NETWORK_FILE_SYSTEMS = "nfs", "cifs", "smb", "ceph", "lustre", "gpfs", "beegfs", "9p", "fuse.sshfs", "fuse.gluster"

log = logging.getLogger(__name__)


class RayRack:
    """While it is entered, a thread follows the nodes that come and go."""

    def __init__(self, address: str, home: Home, limits: Limits, program: Sequence[str] = STAGE) -> None:
        require_own_disk(home.database)
        self.dashboard, self.program = Dashboard(address), program
        self._home, self._limits = home, limits
        self._witness = home.datasets / f".witness-{secrets.token_hex(8)}"
        known = [card for card in remembered_cards(home).values() if card.id != LOCAL]
        self._launchers = {card.id: RayLauncher(self, card.id) for card in known}
        self._on_gpus = any(card.device == "cuda" for card in known)
        self._nodes: dict[str, Node] = {}
        """By the name that their cards' ids begin with."""
        self._outage: str | None = None
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._surveyor = threading.Thread(target=self._keep_surveying)

    def __enter__(self) -> Self:
        """Waits for each node to show that it shares the folders."""
        self._clear()
        try:
            self._witness.touch()
            self.survey()
            deadline = time.monotonic() + FIRST_REPORT_SECONDS
            while not all(node.heard_from for node in self._nodes.values()) and time.monotonic() < deadline:
                time.sleep(BEAT_SECONDS)
                self.survey()
            if not self._launchers:
                raise CardLost(self._outage or f"No node of Ray's cluster has a GPU, or the resource {CPU_SLOT}.")
        except BaseException:
            self._clear()
            raise
        self._surveyor.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._surveyor.join()
        self._clear()

    def launchers(self) -> Mapping[str, "RayLauncher"]:
        return self._launchers.copy()

    def fence(self, folder: StageFolder) -> bool:
        take_back(folder)
        return fence(folder)  # The last server may have used its own card.

    def place_of(self, card_id: str) -> tuple[Node, int]:
        """Raises CardLost."""
        name, _, index = card_id.rpartition(":")
        node = self._nodes.get(name)
        if self._outage or not node or int(index) >= node.order.cards:
            raise CardLost(self._outage or LEFT)
        return node, int(index)

    def survey(self) -> None:
        with self._lock:
            try:
                self._follow(self.dashboard.nodes())
                for node in self._nodes.values():
                    node.tend(self.dashboard)
                self._outage = None
            except CardLost as loss:
                if str(loss) != self._outage:
                    log.warning("%s\n%s", loss, loss.__cause__)
                self._outage = str(loss)
            except OSError as error:
                self._outage = f"The folder that the nodes share cannot be written: {error}."

    def _keep_surveying(self) -> None:
        while not self._closing.wait(SURVEY_SECONDS):
            self.survey()

    def _follow(self, found: list[RayNode]) -> None:
        alive = {node.id for node in found}
        for name in [name for name, node in self._nodes.items() if node.ray.id not in alive]:
            self._nodes.pop(name).forget()
        known = {node.ray.id for node in self._nodes.values()}
        # A job that was meant for a GPU must never end up on a CPU.
        self._on_gpus |= any(node.gpus for node in found)
        for node in found:
            if node.id not in known and (cards := node.gpus if self._on_gpus else node.cpu_slots):
                self._add(node, cards)

    def _add(self, node: RayNode, cards: int) -> None:
        names = (node.name + f"-{number}" * (number > 1) for number in count(1))
        name = next(name for name in names if name not in self._nodes)
        order = GaugeOrder(
            release=version("onecard"), limits=self._limits, cards=cards, on_gpus=self._on_gpus, witness=self._witness
        )
        self._nodes[name] = Node(node, Desk(self._home.nodes / secrets.token_hex(8)), order)
        for card_id in (f"{name}:{index}" for index in range(cards)):
            self._launchers.setdefault(card_id, RayLauncher(self, card_id))

    def _clear(self) -> None:
        """This ends the programs on the nodes, an earlier worker's too, and so gives Ray its GPUs back."""
        shutil.rmtree(self._home.nodes, ignore_errors=True)
        for witness in self._home.datasets.glob(".witness-*"):
            witness.unlink()


@dataclass(frozen=True)
class RayLauncher:
    rack: RayRack
    card_id: str

    def probe(self) -> CardReading:
        node, index = self.rack.place_of(self.card_id)
        return node.reading(index)

    def host_holders(self) -> list[Holder]:
        with suppress(CardLost):
            if report := self.rack.place_of(self.card_id)[0].pulse.latest():
                return report.host_holders
        return []

    def start(self, folder: StageFolder) -> RayRun:
        node, index = self.rack.place_of(self.card_id)
        gpu_uuid, inputs = node.reading(index).uuid, folder.read_order().inputs
        reads = [*map(Path, inputs.models.values()), *(file.path for file in inputs.datasets.values()), inputs.rules]
        order = StageOrder(
            program=list(self.rack.program),
            reads=[path for path in reads if path and path.exists()],
            gpu_uuid=gpu_uuid,
            threads=max(1, node.ray.cpus // node.order.cards),
            folder=hand_over(folder).path,
        )
        return RayRun(self.rack.dashboard, node, folder, order, self.rack.survey)


def require_own_disk(database: Path) -> None:
    """SQLite's locks and shared memory do not hold over a network, and it would corrupt the file."""
    mounts = [one for one in psutil.disk_partitions(all=True) if database.resolve().is_relative_to(one.mountpoint)]
    mount = max(reversed(mounts), key=lambda one: len(one.mountpoint), default=None)
    if mount and mount.fstype.startswith(NETWORK_FILE_SYSTEMS):
        raise JobError(
            f"{database} is on a network file system ({mount.fstype}), where SQLite is not safe. "
            "Keep the home on this machine's own disk, and export its jobs/ and datasets/ to the nodes."
        )
