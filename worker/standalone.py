"""Runs a checked job's stages in turn, with no queue and no database."""

import time
from collections.abc import Generator
from pathlib import Path

from onecard.pipeline.errors import JobError
from onecard.pipeline.protocol import Event, Failed, Inputs, Order, Result, StageFolder
from onecard.pipeline.spec import Job
from onecard.worker.launcher import Launcher

POLL_SECONDS = 0.2

News = Order | Event | Result


def run_stages(job: Job, inputs: Inputs, launcher: Launcher, output: Path) -> Generator[tuple[int, News], None, None]:
    """Yields each stage's index with its order, its events and then its result. Closing this ends the stage."""
    for index in range(len(job.stages)):
        folder = StageFolder(output / job.stage_name(index))
        order = Order(job=job, index=index, inputs=inputs, card=launcher.probe())
        folder.write_order(order)
        yield index, order
        run, outcome, offset = launcher.start(folder), None, 0
        try:
            while outcome is None:
                time.sleep(POLL_SECONDS)
                outcome = run.poll()
                events, offset = folder.read_events(offset)
                yield from ((index, event) for event in events)
        finally:
            if outcome is None:
                run.kill()
        if not isinstance(outcome, Result):
            cause = outcome.message if isinstance(outcome, Failed) else "Something sent it SIGTERM."
            raise JobError(f"Stage {job.stage_name(index)} failed. {cause}\nIts log is {folder.log}")
        yield index, outcome
