"""What keeps a job from every card, and which cards it is for."""

from collections.abc import Collection

from onecard.pipeline.protocol import Card
from onecard.store.disk import Disk
from onecard.store.fit import Fit, Grade, kind_of
from onecard.store.tables import JobRow
from onecard.worker.admission import lost_card
from onecard.worker.downloads import Downloads
from onecard.worker.safeguards import disk_shortage
from onecard.worker.seat import Seat


class Obstacles:
    def __init__(self, disk: Disk, disk_floor: int) -> None:
        self._disk, self._disk_floor = disk, disk_floor
        self.downloads = Downloads()
        self._kinds: dict[Seat, Card] = {}
        self._suited: dict[tuple[str, int], Collection[Seat]] = {}
        """By job and stage."""

    def update(self, seats: Collection[Seat], jobs: Collection[str]) -> None:
        """Only these jobs are still of interest."""
        kinds = {seat: kind_of(seat.card.last) for seat in seats if seat.card.last.answered}
        self._suited = {key: own for key, own in self._suited.items() if key[0] in jobs and kinds == self._kinds}
        self._kinds = kinds

    def seats_for(self, job: JobRow) -> Collection[Seat]:
        """Those that its next stage suits best, lost or not. If it fits none, the stage will say why."""
        assert job.current_stage
        if (key := (job.id, job.current_stage.index)) not in self._suited:
            kinds, fit = set(self._kinds.values()), Fit(job.spec, job.current_stage.index, job.facts)
            grades = {kind: fit.grade(kind) if len(kinds) > 1 else Grade.FITS for kind in kinds}
            best = max(grades.values())
            self._suited[key] = dict.fromkeys(seat for seat, kind in self._kinds.items() if grades[kind] == best)
        return self._suited[key]

    def of(self, job: JobRow, seats: Collection[Seat]) -> str | None:
        """What it must wait for before it can have any of these seats, memory aside."""
        if all(seat.card.last.lost for seat in seats):
            card = next(iter(seats)).card
            return lost_card(card.last.lost or "", card.id)
        return self.downloads.missing(job.inputs) or self.of_disk(job)

    def of_disk(self, job: JobRow, promised: int = 0) -> str | None:
        return disk_shortage(job, self._disk, self._disk_floor + promised)
