"""What the service and a stage's process exchange. Imports no torch.

A stage is `python -m onecard.pipeline.run_stage FOLDER`. It reads the folder's order, appends events, and on success
renames a result into place.
"""

import json
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from onecard.pipeline.errors import JobError
from onecard.pipeline.inputs import Inputs
from onecard.pipeline.kept import Shelf
from onecard.pipeline.record import Record
from onecard.pipeline.spec import Job

EXIT_STOPPED = 75
"""A stage's exit status after SIGTERM: its work is saved, and it has more to do."""
EXIT_GAVE_WAY = 76
STOP_SECONDS = 120
"""How long a stage gets to reach the end of its step when the server stops."""
CHECKPOINTS_KEPT = 2
SPEC_VERSION = 1
"""Of a stored job, and of an order. Raise it, with a migration, when the same JSON would come to mean another job."""

Metrics = dict[str, float]


class GaveWay(Exception):
    """The stage found `StageFolder.give_way` at the end of a step, and has saved its work."""


class Card(Record):
    """The device that stages run on. The budget includes the CUDA context."""

    device: Literal["cuda", "cpu"]
    name: str
    budget_bytes: int
    capability: tuple[int, int] | None = None
    host_bytes: int | None = None
    """Host memory that a stage may use beside a GPU's, if there is a limit."""

    @property
    def has_bf16(self) -> bool:
        """By capability: torch says that Turing supports bf16, and then emulates it."""
        return self.device == "cuda" and (self.capability or (0, 0)) >= (8, 0)


class Order(Record):
    """One stage to run. Its folder stands beside those of the job's other stages, named by `Job.stage_name`."""

    version: int = SPEC_VERSION
    job: Job
    index: int
    inputs: Inputs
    card: Card


class Sample(Record):
    prompt: str
    reply: str
    score: float | None


class Timed(Record):
    time: float = Field(default_factory=time.time)


class Started(Timed):
    """Training begins, or resumes after `step`."""

    type: Literal["started"] = "started"
    step: int
    steps: int
    planned_step_seconds: float = 0
    """The planner's own guess. Measured seconds over this are a card's pace, which `forecast` takes."""


class Stepped(Timed):
    """Steps count from 1. A resumed stage reports again the steps that followed its checkpoint."""

    type: Literal["step"] = "step"
    step: int
    metrics: Metrics
    samples: list[Sample] = []


class Checkpointed(Timed):
    type: Literal["checkpoint"] = "checkpoint"
    step: int


class Noted(Timed):
    type: Literal["note"] = "note"
    level: Literal["info", "warning"] = "info"
    message: str


class Failed(Timed):
    type: Literal["failed"] = "failed"
    message: str
    out_of_memory: bool = False
    """On the device. The stage may do better when other programs hold less of it."""
    crashed: bool = False
    """No fault was found in the job itself, so another try may succeed."""


Event = Annotated[Started | Stepped | Checkpointed | Noted | Failed, Field(discriminator="type")]
_EVENT: TypeAdapter[Event] = TypeAdapter(Event)


class Artifact(Record):
    path: str
    """Relative to the job's folder, such as `1-sft/adapter/adapter_config.json`."""
    bytes: int
    sha256: str


class Result(Record):
    metrics: Metrics
    artifacts: list[Artifact]


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, final: Path) -> None:
    """Rename a finished file or folder into place, so that even a power cut leaves it whole or absent."""
    for path in (*draft.rglob("*"), draft):
        flush_to_disk(path)
    draft.replace(final)
    flush_to_disk(final.parent)


@dataclass(frozen=True)
class StageFolder:
    path: Path

    @property
    def log(self) -> Path:
        """Where a launcher sends the stage's stdout and stderr."""
        return self.path / "log.txt"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def kept(self) -> Shelf:
        """The models of the newest checkpoints, and of the best step."""
        return Shelf(self.path / "kept")

    @property
    def lent(self) -> Shelf:
        """Those that other jobs build on. The stage itself never touches them."""
        return Shelf(self.path / "lent")

    @property
    def tokens(self) -> Path:
        """Its data as tokens, beside the other stages', until no stage can need them."""
        return self.path.with_name("tokens")

    @property
    def give_way(self) -> Path:
        """While this file is there, training stops after a step. Unlike SIGTERM, it never costs any other work."""
        return self.path / "give-way"

    @property
    def finish(self) -> Path:
        """It holds a step. Once training has come that far, it takes no further one, and saves what it has."""
        return self.path / "finish"

    def finishes_after(self, step: int) -> bool:
        return self.finish.exists() and step >= int(self.finish.read_text())

    def checkpoint_files(self) -> list[Path]:
        """Newest first."""
        return sorted(self.checkpoints.glob("[0-9]*-*.pt"), reverse=True)

    def saved_files(self) -> list[Path]:
        """What an unfinished stage has to show for its work, in an order that is safe to copy while it runs."""
        return [*self.checkpoint_files(), *self.kept.files(), *self.lent.files()]

    def keep(self, draft: Path, step: int) -> None:
        """Shelve a step's model, and only then prune the others."""
        shelf, folder = self.kept, self.kept.path / f"{step:08}"
        shelf.path.mkdir(exist_ok=True)
        if folder.exists():
            shelf.discard(folder)
        publish(draft, folder)
        # After a crash, later steps are here too. They will be done again.
        newest = [kept.step for kept in shelf.read().values() if kept.step <= step][:CHECKPOINTS_KEPT]
        shelf.keep_only([*newest, best.step] if (best := shelf.best()) else newest)

    def write_order(self, order: Order) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.write("order.json", order)

    def read_order(self) -> Order:
        content = (self.path / "order.json").read_bytes()
        if (version := json.loads(content)["version"]) != SPEC_VERSION:
            raise JobError(
                f"Its order has format {version}, and the installed onecard reads format {SPEC_VERSION}. "
                "After an upgrade, restart the server and resume the job."
            )
        return Order.model_validate_json(content)

    def write_result(self, result: Result) -> None:
        self.write("result.json", result)

    def read_result(self) -> Result | None:
        """A stage has succeeded if, and only if, it has a result."""
        file = self.path / "result.json"
        return Result.model_validate_json(file.read_bytes()) if file.exists() else None

    def tidy(self) -> None:
        """Once no process is at work here: remove drafts, and after success every checkpoint but the best."""
        self.give_way.unlink(missing_ok=True)
        for draft in self.path.glob("*.partial"):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
        if self.checkpoints.exists() and (result := self.read_result()):
            self.kept.keep_only([int(result.metrics.get("best_step", 0))])
            shutil.rmtree(self.checkpoints)

    def append_event(self, event: Event) -> None:
        with self.events.open("a+b") as file:
            # A crash can leave half a line, which must not swallow this one.
            torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" * torn + _EVENT.dump_json(event) + b"\n")

    def read_events(self, offset: int = 0) -> tuple[list[Event], int]:
        """The whole events after a byte offset, and the offset to read from next."""
        events: list[Event] = []
        if not self.events.exists():
            return events, 0
        with self.events.open("rb") as file:
            # A power cut can take away lines that were read already.
            offset = file.seek(min(offset, self.events.stat().st_size))
            for line in file:
                if not line.endswith(b"\n"):
                    break
                offset += len(line)
                try:
                    events.append(_EVENT.validate_json(line))
                except ValidationError:
                    continue  # Torn by a crash. The resumed stage reports that step again.
        return events, offset

    def write(self, name: str, record: Record) -> None:
        draft = self.path / f"{name}.partial"
        draft.write_text(record.model_dump_json(indent=2), encoding="utf-8")
        publish(draft, self.path / name)
