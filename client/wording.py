"""Jobs, stages and datasets in a few words."""

import time
from collections.abc import Mapping, Sequence

from onecard.client.records import LOCAL_CARD, Checkpoint, Dataset, Finding, Job, Reservation, Stage

HELD_OUT_METRICS = ("eval_loss", "eval_accuracy", "eval_reward")
HEADLINE_METRICS = ("loss", "accuracy", "reward", "kl", *HELD_OUT_METRICS, "win_rate")
RANKING_METRICS = (*HELD_OUT_METRICS, "recent_reward")
SKIPPED_ROWS_SHOWN = 3


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def stage_progress(stage: Stage) -> str:
    """Such as `running  12/40  loss 0.123  reward 1.50  kl 2.31  1m05s left`."""
    parts: list[str] = [stage["status"]]
    if stage["steps"]:
        parts.append(f"{stage['step']}/{stage['steps']}")
    parts += _figures(stage["metrics"], HEADLINE_METRICS)
    if stage["status"] == "running" and stage["eta_seconds"]:
        parts.append(f"{duration(stage['eta_seconds'])} left")
    if source := stage.get("reused_from"):
        parts.append(f"reused from {source}")
    return "  ".join(parts)


def checkpoint_row(one: Checkpoint) -> tuple[str, ...]:
    marks = ["best"] * one["best"] + ["newest"] * one["newest"]
    return one["stage"], str(one["step"]), ", ".join(marks), "  ".join(_figures(one["metrics"], RANKING_METRICS))


def _figures(metrics: Mapping[str, float], names: Sequence[str]) -> list[str]:
    return [f"{name} {metrics[name]:.3f}" for name in names if name in metrics]


def job_name(job: Job, otherwise: str = "") -> str:
    name = job["name"] or otherwise
    return f"trial of {name}" if job["trial"] and name else "trial" if job["trial"] else name


def job_state(job: Job) -> str:
    if job["waiting_for"]:
        return f"queued, waiting for {job['waiting_for']}"
    return ("stopping" if job["stopping"] else job["status"]) + _on(job["card"])


def job_progress(job: Job) -> str:
    stage = next((stage for stage in job["stages"] if stage["status"] != "succeeded"), None)
    if job["queue_position"]:
        start = job["estimated_start_at"]
        return f"place {job['queue_position']} in the queue{f', to start {_when(start)}' if start else ''}"
    if stage is None:
        return ""
    return f"{stage['name']} {stage['step']}/{stage['steps']}" if stage["steps"] else stage["name"]


def queue_row(job: Job) -> tuple[str, ...]:
    start = job["estimated_start_at"]
    return (
        str(job["queue_position"] or job_state(job)),
        job["id"],
        job_name(job),
        job["owner"],
        str(job["priority"]),
        _when(start) if start else "",
        duration(job["eta_seconds"] or 0),
        job["waiting_for"] or "",
    )


def reservation(one: Reservation) -> str:
    until = time.strftime("%a %H:%M", time.localtime(one["ends_at"]))
    state = "The memory is free" if one["ready"] else "The memory is not free yet"
    return f"{one['id']}: {one['bytes'] / 2**30:.2f} GiB{_on(one['card'])} for {one['owner']}, until {until}. {state}."


def _on(card: str | None) -> str:
    return "" if card in (None, LOCAL_CARD) else f" on {card}"


def _when(moment: float) -> str:
    return f"in about {duration(seconds)}" if (seconds := moment - time.time()) >= 1 else "now"


def dataset_summary(dataset: Dataset) -> str:
    rows, skipped = dataset["rows"], dataset["skipped"]
    kinds = (kind if count == rows else f"{count:,} for {kind}" for kind, count in dataset["rows_by_kind"].items())
    lines = [f"Uploaded {dataset['name']}: {rows:,} rows ({', '.join(kinds)})"]
    if skipped["count"]:
        lines[0] += f", and {skipped['count']:,} skipped"
        lines += [f"  line {row['line']}: {row['reason']}" for row in skipped["reasons"][:SKIPPED_ROWS_SHOWN]]
    if unused := dataset["preview"][0].get("unused_columns"):
        lines.append(f"  Not trained on: {unused}")
    return "\n".join(lines)


def finding_lines(finding: Finding) -> str:
    lines = [f"{finding['level']:<9}{finding['subject']:<14}{finding['message']}"]
    return "\n".join([*lines, f"{'':<23}{finding['remedy']}"] if finding["remedy"] else lines)


def result_folder(stages: Sequence[Stage]) -> str:
    """What a job was run for: the last model that it made, or else its report."""
    return next((stage for stage in reversed(stages) if stage["kind"] != "evaluate"), stages[-1])["output"]


def ending(job: Job) -> str:
    """How a job ended, and what to do next."""
    job_id = job["id"]
    if job["status"] != "succeeded":
        lines = [f"{job_id} {'failed' if job['status'] == 'failed' else 'was cancelled'}.", job["error"]]
        lines.append(
            f"`onecard logs {job_id}` shows its output; `onecard resume {job_id}` carries on where it stopped."
        )
    elif job["trial"]:
        lines = [f"{job_id} succeeded, as a trial. Submit the job without --trial to train it."]
    else:
        result = result_folder(job["stages"])
        lines = [f"{job_id} succeeded. The result is {job['folder'] + '/' if job['folder'] else ''}{result}"]
        lines.append(f"Fetch it with: onecard download {job_id} {result}")
    return "\n".join(filter(None, lines))
