"""A job cut down to a few steps of every stage. Batch sizes and lengths stay, so that it needs the same memory."""

from onecard.pipeline.checks import DataReport, JobReport
from onecard.pipeline.spec import Evaluate, Reading, Reinforcing, Stage, Training

STEPS = 3
LEAST_ROWS = 2000
"""Enough to hold some long ones, which the plan goes by."""
HELD_OUT_BATCHES = 2
REPLIES = 64


def as_trial(report: JobReport) -> JobReport:
    """Of a job that has passed its check, so that a trial is refused for all that the job itself would be."""
    stages = [_cut(stage, report.data.get(index)) for index, stage in enumerate(report.job.stages)]
    return report.model_copy(update={"job": report.job.model_copy(update={"stages": stages})})


def _cut(stage: Stage, data: DataReport | None) -> Stage:
    if isinstance(stage, Evaluate):
        return stage.model_copy(update={"replies": min(stage.replies, REPLIES), "max_rows": _rows(stage, LEAST_ROWS)})
    if not isinstance(stage, Training) or data is None:
        return stage
    changes: dict[str, object] = {
        "steps": min(STEPS, stage.steps or STEPS),
        "epochs": None,
        "warmup": stage.warmup and min(stage.warmup, 1.0),
        "eval_every": None,
        "max_rows": _rows(stage, max(LEAST_ROWS, (STEPS + HELD_OUT_BATCHES) * stage.batch_size)),
    }
    if data.held_out > HELD_OUT_BATCHES * stage.batch_size:
        changes |= {"eval_data": [], "eval_size": float(min(stage.batch_size, data.used // 2))}
    if isinstance(stage, Reinforcing):
        changes["guards"] = False  # After a few steps, any reward model is no better than chance.
    return stage.model_copy(update=changes)


def _rows(stage: Reading, most: int) -> int:
    return min(stage.max_rows or most, most)
