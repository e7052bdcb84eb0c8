"""What each PPO and GRPO setting gains for its time and its KL: `python -m benchmarks.defaults TASK MODEL DATA`.

Each run changes one setting from the defaults, trains at a constant rate until its KL or its time is used up, and is
then judged. On `reviews` the judge is a classifier that training never sees, and on `connect-four` the game's rules.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.harness import measure, orders, share_stages, this_card
from benchmarks.judge import share_positive
from benchmarks.reviews_job import fetched, reviews_job
from onecard.pipeline.preparation import prepare
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.kinds import ALGORITHMS
from onecard.pipeline.stages.reinforcing import ReinforcingStage
from onecard.pipeline.stages.rollouts import EVALUATION_STEP

CONNECT_FOUR = Path(__file__).parents[1] / "examples" / "connect_four"
OF_THE_TASK = "kind", "data", "eval_data", "reward", "max_new_tokens", "missing_eos_penalty", "batch_size"
KL_WINDOW, JUDGED = 3, 300


def task_job(task: str, data: Path | None) -> dict:
    if task == "reviews":
        job = reviews_job(data)
    else:
        job = yaml.safe_load((CONNECT_FOUR / "job.yaml").read_text())
        job["stages"][0] |= {key: CONNECT_FOUR / job["stages"][0][key] for key in ("data", "eval_data")}
    *earlier, learning, _ = job["stages"]
    return job | {"stages": [*earlier, {key: learning[key] for key in learning.keys() & OF_THE_TASK}]}


def train(stage: ReinforcingStage, most_kl: float, most_seconds: float) -> tuple[int, float]:
    stage.optimiser.schedule(1, 1)
    start, kls = time.perf_counter(), []
    while time.perf_counter() - start < most_seconds and statistics.fmean(kls[-KL_WINDOW:] or [0]) < most_kl:
        kls.append(stage.update(len(kls) + 1).metrics["kl"])
    return len(kls), time.perf_counter() - start


def judge(stage: ReinforcingStage, task: str) -> str:
    episodes = stage.rollouts(stage.policy, (stage.prepared.held_out or stage.prepared.train)[:JUDGED], EVALUATION_STEP)
    reference = stage.backbone.reply_logprobs(stage.reference, [episode.actions for episode in episodes])
    kl = statistics.fmean(episode.logprobs.sum() for episode in episodes) - reference.mean()
    texts = [stage.chat.reply_text(episode.reply) for episode in episodes]
    good = share_positive(texts) if task == "reviews" else (stage.rewards.each(episodes) > 0).float().mean()
    return f"{good:.1%} good, KL {kl:.1f}, {len(set(texts)) / len(texts):.0%} distinct, such as {texts[:2]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["reviews", "connect-four"])
    parser.add_argument("model")
    parser.add_argument("changes", nargs="+", help="a run's settings, such as 'critic: adapter', or '' for none")
    parser.add_argument("--data", type=Path, help="the reviews job's folder")
    parser.add_argument("--kl", type=float, default=3)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the stages before PPO between runs")
    arguments = parser.parse_args()
    job, card = task_job(arguments.task, arguments.data) | {"model": fetched(arguments.model)}, this_card(11)
    with tempfile.TemporaryDirectory() as scratch:
        earlier = []
        if stages := job["stages"][:-1]:
            earlier, _ = orders(job | {"stages": stages}, arguments.keep or Path(scratch, "earlier"), card)
            list(map(measure, earlier))
        for number, change in enumerate(arguments.changes):
            changed = job["stages"][-1] | yaml.safe_load(f"{{{change}}}")
            folders, _ = orders(job | {"stages": [*stages, changed]}, Path(scratch, str(number)), card)
            share_stages(earlier, folders)
            order = folders[-1].read_order()
            settings = order.job.stages[-1]
            prepared = prepare(order, settings)
            stage = ALGORITHMS[settings.kind](Context(order, folders[-1]), settings, prepared)
            with stage.resources:
                steps, seconds = train(stage, arguments.kl, arguments.seconds)
                print(f"{change or 'defaults'}: {steps} updates in {seconds:.0f} s, {judge(stage, arguments.task)}")


if __name__ == "__main__":
    main()
