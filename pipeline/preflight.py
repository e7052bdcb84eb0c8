"""Checks an upload, or a whole job before it is queued. A `Check` comes in on stdin, an `Answer` goes out on stdout."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from pydantic import TypeAdapter

from onecard.pipeline.checks import (
    Answer,
    Check,
    CheckDataset,
    CheckJob,
    CheckModels,
    JobReport,
    ModelsReport,
    Refusal,
    gather_facts,
)
from onecard.pipeline.data.dataset import describe
from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.settling import settle
from onecard.pipeline.protocol import Order
from onecard.pipeline.spec import Reading


def check_job(check: CheckJob) -> JobReport:
    """Everything but whether it fits, which takes only arithmetic on the report."""
    # Imported here, so that checking an upload does not wait for torch.
    from onecard.pipeline.preparation import MOST_ROWS, read_data, try_rules
    from onecard.pipeline.suitability import check_stage, check_tokenizer_is_used, check_weights, read_shapes

    inputs, reports, notes = check.inputs, {}, []
    shapes = read_shapes(inputs.with_weights(check.job))
    job = settle(check.job, gather_facts(shapes, inputs, {}), check.card)
    check_tokenizer_is_used(job, inputs)
    if check.submitting:
        check_weights(job, inputs)
    for index, stage in enumerate(job.stages):
        where = f"Stage {index + 1} ({stage.kind})"
        try:
            check_stage(job, index, inputs)
            if isinstance(stage, Reading):
                order = Order(job=job, index=index, inputs=inputs, card=check.card)
                data = read_data(order, stage, shapes, MOST_ROWS)
                if check.submitting:
                    try_rules(order, data)
                reports[index] = data.report
                notes += [f"{where}, {note}" for note in data.notes]
        except JobError as error:
            raise JobError(f"{where}: {error}") from error
    return JobReport(job=job, facts=gather_facts(shapes, inputs, reports), data=reports, notes=notes)


def check_models(check: CheckModels) -> ModelsReport:
    from onecard.pipeline.suitability import read_shapes

    return ModelsReport(shapes=read_shapes({location: Path(location) for location in check.locations}))


def answer(check: Check) -> Answer:
    try:
        match check:
            case CheckDataset():
                return describe(check.file)
            case CheckModels():
                return check_models(check)
            case CheckJob():
                return check_job(check)
    except JobError as error:
        return Refusal(message=str(error))


def main() -> None:
    with redirect_stdout(sys.stderr):
        check: Check = TypeAdapter(Check).validate_json(sys.stdin.buffer.read())
        reply = answer(check)
    sys.stdout.buffer.write(reply.model_dump_json().encode())


if __name__ == "__main__":
    main()
