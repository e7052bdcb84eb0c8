"""The README of a stage's output: how the job came to it, and with what results."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path

from onecard.pipeline.inputs import file_version
from onecard.pipeline.protocol import Metrics, Order, StageFolder
from onecard.pipeline.record import Record

LIBRARIES = "onecard", "torch", "transformers", "peft", "bitsandbytes"
_MECHANICS = "seconds", "_bytes", "computed_tokens"
_HASHES = "hashes.json"


class _Hashes(Record):
    """Each stage leaves them for the next, so that a job reads its data for this only once."""

    by_version: dict[str, str] = {}


def write_model_card(output: Path, order: Order, folder: StageFolder, metrics: Metrics) -> None:
    job = order.job.model_copy(update={"stages": order.job.stages[: order.index + 1]})
    names = [job.stage_name(index) for index in range(len(job.stages))]
    earlier = {name: StageFolder(folder.path.with_name(name)).read_result() for name in names[:-1]}
    results = {name: result.metrics for name, result in earlier.items() if result} | {names[-1]: metrics}
    sections = {
        "Results": "\n\n".join(f"### {name}\n\n{_table(each)}" for name, each in results.items()),
        "Settings": _block(job.model_dump(mode="json", exclude_none=True)),
        "Data": _block(_describe_data(order, sorted(job.dataset_names()), folder)),
        "Revisions of Hub models": _block({pinned.repo: pinned.commit for pinned in order.inputs.hub.values()}),
        "Versions": _block({name: version(name) for name in LIBRARIES} | {"device": order.card.name}),
    }
    parts = [f"# {names[-1]}", "Made by onecard. A training stage's results are those of its last step."]
    parts += [f"## {title}\n\n{text}" for title, text in sections.items()]
    (output / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _table(metrics: Metrics) -> str:
    rows = (f"| `{name}` | {value:.4g} |" for name, value in metrics.items() if not name.endswith(_MECHANICS))
    return "\n".join(["| metric | value |", "|---|---|", *rows])


def _block(content: object) -> str:
    """JSON escapes line breaks, so no name of a user's can start a line and close the fence."""
    return f"```json\n{json.dumps(content, indent=2)}\n```"


def _describe_data(order: Order, names: list[str], folder: StageFolder) -> dict[str, object]:
    last = folder.path.with_name(order.job.stage_name(max(0, order.index - 1))) / _HASHES
    hashes = _Hashes.model_validate_json(last.read_bytes()) if last.exists() else _Hashes()
    described: dict[str, object] = {}
    for name in names:
        file = order.inputs.datasets[name]
        if (key := f"{file.path} {file_version(file.path)}") not in hashes.by_version:
            with file.path.open("rb") as content:
                hashes.by_version[key] = hashlib.file_digest(content, "sha256").hexdigest()
        described[name] = {"file": file.name, "sha256": hashes.by_version[key], "columns": file.columns}
    folder.write(_HASHES, hashes)
    return described
