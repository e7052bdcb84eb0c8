"""Checks an upload, or a whole job before it is queued. A `Check` comes in on stdin, an `Answer` goes out on stdout."""

import sys
from contextlib import redirect_stdout

from pydantic import TypeAdapter

from onecard.pipeline.data.dataset import describe
from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.planner import settle
from onecard.pipeline.protocol import Answer, Check, CheckDataset, CheckJob, JobReport, Order, Refusal
from onecard.pipeline.spec import Training

MOST_ROWS = 10_000
"""Of a stage's data, how many rows are tokenised while the user waits."""


def check_job(check: CheckJob) -> JobReport:
    # Imported here, so that checking an upload does not wait for torch.
    from onecard.pipeline.model.loading import require_weights
    from onecard.pipeline.preparation import causal_shape, prepare

    job = settle(check.job, causal_shape(check.inputs.models[check.job.model]).parameters, check.card)
    for location in check.inputs.models.values():
        require_weights(location)
    steps, notes = [0] * len(job.stages), []
    for index, stage in enumerate(job.stages):
        if isinstance(stage, Training):
            where = f"Stage {index + 1} ({stage.kind})"
            try:
                prepared = prepare(Order(job=job, index=index, inputs=check.inputs, card=check.card), stage, MOST_ROWS)
            except JobError as error:
                raise JobError(f"{where}: {error}") from error
            steps[index] = prepared.steps
            notes += [f"{where}, {note}" for note in prepared.notes]
    return JobReport(job=job, steps=steps, notes=notes)


def answer(check: Check) -> Answer:
    try:
        return describe(check.file) if isinstance(check, CheckDataset) else check_job(check)
    except JobError as error:
        return Refusal(message=str(error))


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        reply = answer(TypeAdapter(Check).validate_json(sys.stdin.buffer.read()))
    sys.stdout.buffer.write(reply.model_dump_json().encode())
