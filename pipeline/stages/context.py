"""What every stage starts from, and how its result is published."""

import hashlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from onecard.pipeline.memory.device import Device
from onecard.pipeline.protocol import Artifact, Metrics, Order, Result, StageFolder, publish
from onecard.pipeline.stages.model_card import write_model_card
from onecard.pipeline.stopping import Stop


@dataclass(frozen=True)
class Context:
    order: Order
    folder: StageFolder
    stop: Stop = field(default_factory=Stop)

    @cached_property
    def device(self) -> Device:
        return Device(self.order.card, self.order.job.precision)

    def produce(self, name: str, make: Callable[[Path], Metrics]) -> Result:
        """`make` fills and verifies a draft folder, which only then gets its name."""
        draft, final = self.folder.path / f"{name}.partial", self.folder.path / name
        # Without a result, either is left from an attempt that died, and nobody has been told of it.
        for leftover in (draft, final):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir()
        metrics = make(draft)
        write_model_card(draft, self.order, self.folder, metrics)
        publish(draft, final)
        files = sorted(path for path in final.rglob("*") if path.is_file())
        return Result(metrics=metrics, artifacts=[self._describe(file) for file in files])

    def _describe(self, file: Path) -> Artifact:
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        # In a cluster, the folder does not have the stage's name until the stage has ended.
        path = f"{self.order.job.stage_name(self.order.index)}/{file.relative_to(self.folder.path).as_posix()}"
        return Artifact(path=path, bytes=file.stat().st_size, sha256=digest)
