"""Everything that a stage needs to carry on as if it had never stopped.

The place in the data and the sampling noise follow from the seed and the step, so there is no random state to save.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.protocol import Metrics, publish

FILE = "checkpoint.pt"


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    step: int
    optimiser: dict[str, Any]
    controls: dict[str, float]
    metrics: Metrics
    # Rounding depends on these two.
    plan: Plan
    threads: int

    def save(self, folder: Path) -> None:
        draft = folder / f"{FILE}.partial"
        torch.save(vars(self) | {"version": 1, "plan": asdict(self.plan)}, draft)
        publish(draft, folder / FILE)


def load_checkpoint(folder: Path) -> Checkpoint | None:
    if not (folder / FILE).exists():
        return None
    saved = torch.load(folder / FILE, weights_only=True)
    del saved["version"]
    return Checkpoint(**saved | {"plan": Plan(**saved["plan"])})
