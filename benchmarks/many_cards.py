"""How many cards one server can feed: the real worker and store, with cards and stages that cost next to nothing.

python -m benchmarks.many_cards --cards 8 32 64

Each card is busy with a stage that reports a step every second, and as many jobs again wait. Each has an owner of its
own, so one gives way at the end of every slice. What Ray and a network file system add is not counted.
"""

import argparse
import random
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import select

from onecard.pipeline.protocol import StageFolder, Stepped
from onecard.store.card import CardReading, Holder
from onecard.store.home import Home
from onecard.store.store import Store
from onecard.store.tables import StageRow
from onecard.worker.launcher import Stopped
from tests.service.harness import wait_for
from tests.service.machine import working
from tests.service.seven_b import card, queue

METRICS = dict.fromkeys(["seconds", *(f"metric_{number}" for number in range(20))], 1.0)


@dataclass
class PaperCard:
    """A launcher, and the stage that it runs."""

    folder: StageFolder | None = None
    left_at: float | None = None
    idle_seconds: list[float] = field(default_factory=list)

    def probe(self) -> CardReading:
        return card()

    def host_holders(self) -> list[Holder]:
        return []

    def start(self, folder: StageFolder) -> "PaperCard":
        if self.left_at:
            self.idle_seconds.append(time.monotonic() - self.left_at)
        self.folder = folder
        return self

    def poll(self) -> Stopped | None:
        if self.folder and self.folder.give_way.exists():
            self.stop()
        return None if self.folder else Stopped()

    def holder(self) -> Holder:
        return Holder(pid=0, name=None, bytes=0)

    def stop(self) -> None:
        self.folder, self.left_at = None, time.monotonic()

    kill = stop


@dataclass
class PaperRack:
    cards: dict[str, PaperCard]

    def launchers(self) -> dict[str, PaperCard]:
        return self.cards


def seconds_until_stored(store: Store, folder: StageFolder, step: int) -> float:
    """Gives up after a second. The job may have given way meanwhile, which stores its events too."""
    began, stored = time.monotonic(), select(StageRow.step).filter_by(job_id=folder.path.parent.name, index=0)
    while time.monotonic() < began + 1:
        with store.jobs.database.read() as session:
            if session.scalar(stored) == step:
                break
        time.sleep(0.02)
    return time.monotonic() - began


def measure(store: Store, count: int, seconds: float, slice_seconds: float) -> str:
    cards = {f"node:{index}": PaperCard() for index in range(count)}
    for owner in (f"user-{number}" for number in range(2 * count)):
        store.users.add(owner)
        queue(store, owner=owner)
    store.queue.set_slice(3600)
    with working(store, PaperRack(cards)):
        wait_for(lambda: all(one.folder for one in cards.values()), seconds=600)
        for job in store.jobs.on_card():  # Or all slices would end together.
            store.queue.charge({job: random.uniform(0, slice_seconds)})
        store.queue.set_slice(slice_seconds)
        lags, began, cpu = [], time.monotonic(), time.process_time() - time.thread_time()
        for step in range(1, int(seconds) + 1):
            folders = [folder for one in cards.values() if (folder := one.folder)]
            for folder in folders:
                folder.append_event(Stepped(step=step, metrics=METRICS))
            lags += [seconds_until_stored(store, random.choice(folders), step)] if folders else []
            time.sleep(max(0, began + step - time.monotonic()))
        load = (time.process_time() - time.thread_time() - cpu) / (time.monotonic() - began)
        idle = [each for one in cards.values() for each in one.idle_seconds]
    return (
        f"| {count} | {load:.0%} | {statistics.median(lags):.2f} / {max(lags):.2f} "
        f"| {statistics.median(idle):.2f} / {max(idle):.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", type=int, nargs="+", default=[8, 32, 64])
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--slice-seconds", type=float, default=60)
    arguments = parser.parse_args()
    print("| cards | the worker, of one core | a step is stored after (s) | a card is idle between jobs (s) |")
    print("|---|---|---|---|")
    for count in arguments.cards:
        with tempfile.TemporaryDirectory() as folder:
            store = Store.prepare(Home(Path(folder)))
            print(measure(store, count, arguments.seconds, arguments.slice_seconds), flush=True)


if __name__ == "__main__":
    main()
