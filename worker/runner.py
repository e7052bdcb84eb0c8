"""Sees a job through its stages on one card, until it ends or goes back to the queue."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from onecard.pipeline.errors import JobError
from onecard.pipeline.full_disk import is_disk_full
from onecard.pipeline.protocol import STOP_SECONDS, Failed, Noted, Order, Result, StageFolder
from onecard.store.card import LOCAL
from onecard.store.errors import Unavailable
from onecard.store.store import Store
from onecard.store.tables import JobRow, StageRow
from onecard.store.versions import require_same_models
from onecard.worker.admission import Start, Wait, crowded_out
from onecard.worker.handing_over import take_back
from onecard.worker.launcher import CardLost, Outcome, StageRun, Stopped
from onecard.worker.room import Occupant
from onecard.worker.safeguards import Watchdog
from onecard.worker.seat import Seat, Tenancy
from onecard.worker.turns import Turns, cause_of

POLL_SECONDS = 0.2
MOST_CRASHES = 5
"""In a row, with no new checkpoint in between."""

log = logging.getLogger(__name__)


class Shutdown:
    """Once it has begun, each stage saves a checkpoint, and its job goes back to the queue."""

    def __init__(self) -> None:
        self.kill_at = math.inf

    @property
    def begun(self) -> bool:
        return self.kill_at < math.inf

    def begin(self) -> None:
        self.kill_at = min(self.kill_at, time.monotonic() + STOP_SECONDS)


@contextmanager
def failing_alone(store: Store, job: JobRow) -> Iterator[None]:
    """If a job's fault ended the worker, the next worker would take the same job, and so on for ever."""
    try:
        yield
    except Unavailable:
        raise
    except Exception as error:
        log.exception("%s: failed in the worker", job.id)
        store.jobs.apply(job.id, "fail", error=cause_of(error))


def collect(store: Store, job: JobRow, stage: StageRow) -> None:
    """What the stage's last process left. Tidying comes first, as it may make room for the database."""
    folder = store.home.stage(job.id, stage.name)
    take_back(folder)  # A full disk may have stopped it half way to a node or back. An order would then replace it.
    folder.tidy()
    store.history.ingest(job.id, stage.index)


@dataclass(frozen=True)
class Runner:
    store: Store
    turns: Turns
    seat: Seat
    tenancy: Tenancy
    shutdown: Shutdown
    stall_minutes: float

    def run(self) -> None:
        with failing_alone(self.store, self.tenancy.job):
            self._run_job(self.tenancy.job)

    def _run_job(self, job: JobRow) -> None:
        jobs, reuse = self.store.jobs, self.store.reuse
        job = reuse.take(job.id, "running")
        while stage := job.current_stage:
            log.info("%s: stage %s%s", job.id, stage.name, f" on {job.card}" * (job.card != LOCAL))
            match self._run_stage(job, stage):
                case Result() as result:
                    job = jobs.finish_stage(job.id, stage.index, result)
                    job = reuse.take(job.id, "running") if job.current_stage else job
                    if job.current_stage and (why := self.turns.between_stages(self.tenancy)):
                        self._note_giving_way(job, job.current_stage, why)
                        job = jobs.apply(job.id, "release")
                        break
                case Failed(message=message):
                    job = jobs.apply(job.id, "fail", error=f"Stage {stage.name} failed. {message}")
                    break
                case Stopped():
                    job = jobs.apply(job.id, "release")
                    break
        log.info("%s: %s", job.id, job.state)

    def _run_stage(self, job: JobRow, stage: StageRow) -> Outcome:
        """Through crashes, until it ends or its job must go back to the queue."""
        collect(self.store, job, stage)
        if result := self._folder(job, stage).read_result():
            return result
        while start := self._may_start(job):
            outcome = self._attempt(job, stage, start)
            collect(self.store, job, stage)
            if not isinstance(outcome, Failed):
                return outcome
            if excuse := self._excuse(job, outcome, start):
                self._note(job, stage, excuse)
                break
            if not outcome.crashed:
                return outcome
            crashes = self.store.jobs.count_crash(job.id, stage.index)
            if crashes >= MOST_CRASHES:
                return Failed(message=f"It crashed {crashes} times with no new checkpoint. {outcome.message}")
            self._note(
                job, stage, f"The stage crashed, and resumes: try {crashes + 1} of {MOST_CRASHES}. {outcome.message}"
            )
        return Stopped()

    def _may_start(self, job: JobRow) -> Start | None:
        reading = self.seat.card.look()
        if self.shutdown.begun or self.store.jobs.get(job.id).state != "running":
            return None
        if self.turns.obstacle(job, self.seat) or not self.turns.suits(job, self.seat):
            return None
        admission = self.seat.room.admit(job, reading)
        return None if isinstance(admission, Wait) else admission

    def _excuse(self, job: JobRow, failure: Failed, start: Start) -> str | None:
        """Why the failure was the machine's. Each such cause also keeps the job waiting, so this cannot spin."""
        reading = self.seat.card.look()
        # Without its card, a stage gives up with what looks like the job's own error.
        if (reading.lost or failure.crashed) and (obstacle := self.turns.obstacle(job, self.seat)):
            return f"The stage ended, and is queued again to wait for {obstacle}.\n{failure.message}"
        if excuse := crowded_out(failure, start.card, reading):
            return excuse
        if failure.out_of_memory and start.beside_reservations:
            self.seat.room.was_too_little(job, start.card)
            return "The stage ran out of memory in what reservations leave, so it is queued again."
        return None

    def _attempt(self, job: JobRow, stage: StageRow, start: Start) -> Outcome:
        folder, before = self._folder(job, stage), self.seat.card.recent()
        self.store.reuse.record(job.id, stage.index)
        self.store.paces.assign(job.id, stage.index, start.card.name)
        if start.note:
            self.store.history.note(job.id, stage.index, start.note)
        try:
            require_same_models(job.inputs, job.model_versions)
            folder.write_order(Order(job=job.spec, index=stage.index, inputs=job.inputs, card=start.card))
            run = self.seat.card.launcher.start(folder)
        except JobError as error:
            return Failed(message=str(error), crashed=isinstance(error, CardLost))
        except OSError as error:
            return Failed(message=f"It could not be started: {error}.", crashed=is_disk_full(error))
        self.tenancy.occupant = Occupant(job, start, run, before)
        try:
            return self._follow(job, stage, run)
        except Exception:
            run.kill()  # Or it would share the card with the next job.
            raise
        finally:
            self.tenancy.occupant = None

    def _follow(self, job: JobRow, stage: StageRow, run: StageRun) -> Outcome:
        folder = self._folder(job, stage)
        watchdog, stall, why = Watchdog(folder, self.stall_minutes), None, None
        while not (outcome := run.poll()):
            if (stall := stall or watchdog.stall()) or time.monotonic() > self.shutdown.kill_at:
                run.kill()
            elif self.shutdown.begun:
                run.stop()
            with suppress(Unavailable):  # Training needs no database, and its events keep.
                self._keep_up(job, stage, run)
            why = self.tenancy.objection
            with suppress(OSError):  # A full disk has no room for a checkpoint either.
                folder.give_way.touch() if why else folder.give_way.unlink(missing_ok=True)
            time.sleep(POLL_SECONDS)
        if why and isinstance(outcome, Stopped) and not stall:
            self._note_giving_way(job, stage, why)
        return stall if stall and isinstance(outcome, Stopped) else outcome

    def _keep_up(self, job: JobRow, stage: StageRow, run: StageRun) -> None:
        """Pass its owner's requests on to the stage, and its events to the store."""
        now, events = self.store.jobs.get(job.id), self._folder(job, stage).events
        match now.state:
            case "cancelling":
                run.kill()
            case "pausing":
                run.stop()
        if events.exists() and events.stat().st_size != now.stages[stage.index].events_offset:
            self.store.history.ingest(job.id, stage.index)

    def _note(self, job: JobRow, stage: StageRow, message: str) -> None:
        self.store.history.note(job.id, stage.index, Noted(level="warning", message=message))

    def _note_giving_way(self, job: JobRow, stage: StageRow, why: str) -> None:
        self.store.history.note(job.id, stage.index, Noted(message=f"The job gave way {why}."))

    def _folder(self, job: JobRow, stage: StageRow) -> StageFolder:
        return self.store.home.stage(job.id, stage.name)
