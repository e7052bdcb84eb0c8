"""The reviews job through onecard and through TRL, one after the other: `python -m benchmarks.reviews DATA`.

The first seed runs the whole job. The others run PPO again from that seed's SFT policy and reward model, for as long as
it takes the judge to find 95% of the replies positive.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import GIB, Measured, measure, orders, share_stages, this_card
from benchmarks.judge import Verdict, judge
from benchmarks.peer.launching import measure_peer
from benchmarks.reviews_job import reviews_job
from onecard.pipeline.protocol import StageFolder

GOAL = 0.95
PPO = 2


def _onecard(folder: StageFolder, *, snapshots: bool) -> Measured:
    return measure(folder, ["benchmarks.snapshots"]) if snapshots else measure(folder)


@dataclass(frozen=True)
class Side:
    name: str
    run: Callable[..., Measured]
    sft_output: str
    ppo_settings: dict
    judged_steps: range


TRLS_OWN = {"critic": "adapter", "beta": 0.05}
"""Its critic is a model of its own, started from the reward model, and this is its default beta."""
SIDES = (
    Side("onecard", _onecard, "adapter", {}, range(11, 29)),
    Side("trl", measure_peer, "model", TRLS_OWN, range(8, 17)),
)


@dataclass(frozen=True)
class Contest:
    data: Path
    folder: Path

    def stages(self, side: Side, seed: int) -> list[StageFolder]:
        job = reviews_job(self.data)
        job["stages"][PPO] |= side.ppo_settings | {"seed": seed}
        folders, _ = orders(job, self.folder / f"{side.name}-{seed}", this_card(11))
        return folders

    def run(self, side: Side, seed: int, first: list[StageFolder] | None) -> list[StageFolder]:
        folders = self.stages(side, seed)
        if first:
            share_stages(first[:PPO], folders)
            folders[PPO].finish.write_text(str(side.judged_steps[-1]))
        wanted = folders if side.name == "onecard" and not first else folders[: PPO + 1]
        runs = [side.run(folder, snapshots=folder is folders[PPO]) for folder in wanted]
        if not first:
            steps = ", ".join(f"{run.step_seconds():.0f}" for run in runs if run.steps)
            print(
                f"{side.name}, whole job: {sum(run.seconds for run in runs):.0f} s, of which steps {steps}; "
                f"{max(run.host_bytes for run in runs) / GIB:.1f} GiB; {runs[1].result['eval_accuracy']:.1%} of test "
                f"pairs right; {self.verdict(side, folders, len(runs[PPO].steps))}"
            )
        for step in side.judged_steps:
            if (verdict := self.verdict(side, folders, step)).positive >= GOAL:
                break
        print(f"{side.name}, seed {seed}: after {step} updates and {runs[PPO].step_seconds(step):.0f} s, {verdict}")
        return folders

    def verdict(self, side: Side, folders: list[StageFolder], step: int) -> Verdict:
        policy = folders[PPO].path / "snapshots" / str(step)
        if not (kept := policy / "verdict.json").exists():
            tokenizer = self.folder / "onecard-0" / "1-sft" / "adapter"
            verdict = judge(policy, folders[0].path / side.sft_output, tokenizer, self.data / "prompts.jsonl")
            kept.write_text(verdict.model_dump_json())
        return Verdict.model_validate_json(kept.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the reviews job's folder")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=[side.name for side in SIDES])
    parser.add_argument("--keep", type=Path, help="a folder that keeps finished stages, so that a run can be resumed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        contest, firsts = Contest(arguments.data, (arguments.keep or Path(scratch)).resolve()), {}
        for seed in range(arguments.seeds):
            for side in (side for side in SIDES if arguments.only in (None, side.name)):
                firsts.setdefault(side.name, contest.run(side, seed, firsts.get(side.name)))


if __name__ == "__main__":
    main()
