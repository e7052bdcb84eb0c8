"""The reviews job with nothing but its model and its data, by each method: `python -m benchmarks.no_settings DATA`."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.harness import measure, orders, share_stages, this_card
from benchmarks.judge import judge
from benchmarks.reviews_job import reviews_job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the reviews job's folder")
    parser.add_argument("--methods", nargs="+", default=["ppo", "dpo", "grpo"], choices=["ppo", "dpo", "grpo"])
    parser.add_argument("--seed", type=int, default=0, help="of the last stage")
    parser.add_argument("--keep", type=Path, help="a folder that keeps finished stages, so that a run can be resumed")
    arguments = parser.parse_args()
    job, card = reviews_job(arguments.data), this_card(11)
    sft, reward, ppo = ({"kind": stage["kind"], "data": stage["data"]} for stage in job["stages"][:3])
    methods = {"ppo": ppo, "dpo": reward | {"kind": "dpo"}, "grpo": ppo | {"kind": "grpo"}}
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        earlier, _ = orders(job | {"stages": [sft, reward]}, folder / "earlier", card)
        list(map(measure, earlier))
        before = earlier[0].path / "adapter"
        for name in arguments.methods:
            stages = [sft, reward, methods[name] | {"seed": arguments.seed}]
            folders, _ = orders(job | {"stages": stages}, folder / f"{name}-{arguments.seed}", card)
            share_stages(earlier, folders)
            run = measure(folders[-1])
            verdict = judge(folders[-1].path / "adapter", before, before, arguments.data / "prompts.jsonl")
            print(
                f"{name}: {len(run.steps)} steps in {run.step_seconds():.0f} s, {verdict}",
                *verdict.replies[::30],
                sep="\n ",
            )


if __name__ == "__main__":
    main()
