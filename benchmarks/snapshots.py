"""A stage's process that also saves its policy after every step, off the clock, for a judge to read later."""

import sys

from onecard.pipeline import run_stage
from onecard.pipeline.train.loop import Loop


def main() -> int:
    take_step = Loop._step

    def take_step_and_save(loop: Loop, step: int, *rest):
        metrics = take_step(loop, step, *rest)
        (folder := loop.folder.path / "snapshots" / str(step)).mkdir(parents=True, exist_ok=True)
        loop.algorithm.save(folder)
        return metrics

    Loop._step = take_step_and_save
    return run_stage.main()


if __name__ == "__main__":
    sys.exit(main())
