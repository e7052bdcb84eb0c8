"""Takes jobs from the queue, one at a time, and sees each stage through."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from onecard.pipeline.errors import JobError
from onecard.pipeline.protocol import Failed, Order, Result, StageFolder
from onecard.store.card import write_reading
from onecard.store.store import Store
from onecard.store.tables import JobRow, StageRow
from onecard.store.versions import require_same_models
from onecard.worker.admission import Start, Wait, admit, crowded_out
from onecard.worker.launcher import Launcher, Outcome, StageRun, Stopped
from onecard.worker.steady import SteadyLauncher

POLL_SECONDS = 0.2
PROBE_SECONDS = 2

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, store: Store, launcher: Launcher) -> None:
        self._store = store
        self._launcher = SteadyLauncher(launcher)
        self._stopping = False
        self._probed_at = -math.inf
        self._held_at = -math.inf

    def run(self) -> None:
        """Work until `stop`. The caller makes sure that this is the home's only worker."""
        self._recover()
        self._publish_reading()  # `serve` waits for this one, so a failure to write it must end the worker.
        while not self._stopping:
            self._watch_card()
            if self._next_can_start() and (job := self._store.jobs.claim()):
                with self._failing_alone(job):
                    self._run_job(job)
            else:
                time.sleep(POLL_SECONDS)

    def stop(self) -> None:
        """Have the running stage save a checkpoint, put its job back in the queue, and return from `run`."""
        self._stopping = True

    def _recover(self) -> None:
        """A job that is on the card now was left by a worker that died, and its stage died with that worker."""
        for job in map(self._store.jobs.get, self._store.jobs.on_card()):
            with self._failing_alone(job):
                for stage in job.stages:
                    self._store.history.ingest(job.id, stage.index)
                self._store.jobs.apply(job.id, "release")

    @contextmanager
    def _failing_alone(self, job: JobRow) -> Iterator[None]:
        """If a job's fault ended the worker, the next worker would take the same job, and so on for ever."""
        try:
            yield
        except Exception as error:
            log.exception("%s: failed in the worker", job.id)
            cause = f"The worker failed with {type(error).__name__}: {error}\nThe server's log has the traceback."
            self._store.jobs.apply(job.id, "fail", error=cause)

    def _next_can_start(self) -> bool:
        """A job waits for memory in the queue, where pausing and cancelling it need nothing of the worker."""
        jobs = self._store.jobs
        if time.monotonic() - self._held_at < PROBE_SECONDS or not (waiting := jobs.waiting()):
            return False
        job = jobs.get(waiting[0])
        assert job.current_stage
        try:
            admission = admit(job.spec, job.current_stage.index, job.facts, self._launcher)
        except Exception:
            log.exception("%s: cannot be admitted", job.id)
            return True  # Only a claimed job can fail. It is admitted once more then, and fails with this cause.
        if isinstance(admission, Wait):
            jobs.hold(job.id, admission.reason)
            self._held_at = time.monotonic()
        return isinstance(admission, Start)

    def _run_job(self, job: JobRow) -> None:
        jobs = self._store.jobs
        while stage := job.current_stage:
            log.info("%s: stage %s", job.id, stage.name)
            match self._run_stage(job, stage):
                case Result() as result:
                    job = jobs.finish_stage(job.id, stage.index, result)
                case Failed(message=message):
                    job = jobs.apply(job.id, "fail", error=f"Stage {stage.name} failed. {message}")
                    break
                case Stopped() | Wait():
                    job = jobs.apply(job.id, "release")
                    break
        log.info("%s: %s", job.id, job.state)

    def _run_stage(self, job: JobRow, stage: StageRow) -> Outcome | Wait:
        folder = self._store.home.stage(job.id, stage.name)
        if result := folder.read_result():
            return result
        start = admit(job.spec, stage.index, job.facts, self._launcher)
        if isinstance(start, Wait):
            return start
        if self._stopping or self._store.jobs.get(job.id).state != "running":
            return Stopped()
        self._store.paces.assign(job.id, stage.index, start.card.name)
        outcome = self._attempt(job, stage, folder, start)
        if isinstance(outcome, Failed) and (note := crowded_out(outcome, start.card, self._launcher.probe())):
            folder.append_event(note)
            self._store.history.ingest(job.id, stage.index)
            return Stopped()
        return outcome

    def _attempt(self, job: JobRow, stage: StageRow, folder: StageFolder, start: Start) -> Outcome:
        try:
            require_same_models(job.inputs, job.model_versions)
            folder.write_order(Order(job=job.spec, index=stage.index, inputs=job.inputs, card=start.card))
            if start.note:
                folder.append_event(start.note)
            run = self._launcher.start(folder)
        except JobError as error:
            return Failed(message=str(error))
        except OSError as error:
            return Failed(message=f"It could not be started: {error}.")
        try:
            return self._follow(job, stage, run)
        except Exception:
            run.kill()  # Or it would share the card with the next job.
            raise

    def _follow(self, job: JobRow, stage: StageRow, run: StageRun) -> Outcome:
        while True:
            outcome = run.poll()
            self._store.history.ingest(job.id, stage.index)
            if outcome:
                return outcome
            self._pass_on_requests(job.id, run)
            self._watch_card()
            time.sleep(POLL_SECONDS)

    def _pass_on_requests(self, job_id: str, run: StageRun) -> None:
        state = self._store.jobs.get(job_id).state
        if state == "cancelling":
            run.kill()
        elif state == "pausing" or self._stopping:
            run.stop()

    def _watch_card(self) -> None:
        if time.monotonic() - self._probed_at >= PROBE_SECONDS:
            try:
                self._publish_reading()
            except OSError as error:
                log.warning("The card's reading cannot be written, so the API shows the last one: %s", error)

    def _publish_reading(self) -> None:
        self._probed_at = time.monotonic()
        write_reading(self._store.home, self._launcher.probe())
