"""The 7B workloads, through onecard's own stages, on random weights: `python -m benchmarks.seven_b ppo-7b`."""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import GIB, Measured, measure, orders, this_card
from benchmarks.random_models import SHAPES, build_apart, words

WARM_UP_STEPS = 2


def workloads(classifier: Path, steps: int) -> dict[str, tuple[str, list[dict]]]:
    """Each one's unit and its stages, of which the last is measured. Lengths include the end token."""
    rng = random.Random(0)
    pairs = [
        {"prompt": words(rng, 256), "chosen": words(rng, 127), "rejected": words(rng, 127)} for _ in range(32 * steps)
    ]
    reward = {"kind": "reward", "data": pairs, "steps": steps, "batch_size": 16}
    quick_reward = reward | {"data": pairs[:4], "steps": 1}
    prompts = [{"prompt": words(rng, 128)} for _ in range(64 * steps)]
    ppo = {"kind": "ppo", "data": prompts, "steps": steps, "batch_size": 64, "max_new_tokens": 128}

    def sft(lengths: list[int]) -> list[dict]:
        rows = [{"prompt": words(rng, 1), "completion": words(rng, length - 2)} for length in lengths]
        return [{"kind": "sft", "data": rows, "batch_size": 16}]

    ragged = [min(512, max(16, int(150 * rng.lognormvariate(0, 0.7)))) for _ in range(64 * steps)]
    return {
        "ppo-7b": ("episodes", [quick_reward, ppo]),
        "ppo-7b-fp16": ("episodes", [quick_reward, ppo]),
        "ppo-7b-critic": ("episodes", [quick_reward, ppo | {"critic": "adapter"}]),
        "ppo-7b-visitor": ("episodes", [ppo | {"reward": {"model": str(classifier)}}]),
        "sft-ragged": ("tokens", sft(ragged)),
        "sft-full": ("tokens", sft([512] * 16 * steps)),
        "reward-7b": ("pairs", [reward]),
    }


def report(name: str, unit: str, batch_size: int, run: Measured) -> None:
    line = f"{name}: {run.device_bytes / GIB:.2f} GiB on the device, {run.host_bytes / GIB:.1f} GiB on the host"
    if steady := run.steps[WARM_UP_STEPS:]:
        mean = {metric: statistics.mean(step[metric] for step in steady) for metric in steady[0].keys() & steady[-1]}
        rate = (mean["tokens"] if unit == "tokens" else batch_size) / mean["seconds"]
        phases = ", ".join(f"{key[:-8]} {mean[key]:.2f} s" for key in sorted(mean) if key.endswith("_seconds"))
        line += (
            f", {rate:,.2f} {unit}/s, first step done at {run.start_up_seconds:.0f} s, "
            f"{mean['computed_tokens'] / mean['tokens']:.2f} forward passes a token" + f" ({phases})" * bool(phases)
        )
    print(line + f", out of memory {run.redone} times" * bool(run.redone), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(workloads(Path(), 1)))
    parser.add_argument("--shape", choices=list(SHAPES), default="vicuna-7b", help="'tiny' rehearses on a CPU")
    parser.add_argument("--memory", type=float, default=11, help="GiB, the CUDA context included")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--weights", type=Path, help="a folder that keeps the random weights between runs")
    arguments = parser.parse_args()

    card = this_card(arguments.memory)
    print(f"{arguments.shape} on {card.name}, within {arguments.memory} GiB")
    with tempfile.TemporaryDirectory() as scratch:
        model = (arguments.weights or Path(scratch)).resolve() / arguments.shape
        classifier = model.with_name(f"{model.name}-classifier")
        visits = "ppo-7b-visitor" in arguments.workloads
        build_apart([(arguments.shape, model, False), *[(arguments.shape, classifier, True)] * visits])
        for name in arguments.workloads:
            unit, stages = workloads(classifier, arguments.steps)[name]
            precision = "fp16" if name.endswith("fp16") else "auto"  # The path of a card older than Ampere.
            job = {"model": str(model), "template": "none", "quantization": "nf4", "precision": precision}
            folders, _ = orders(job | {"stages": stages}, Path(scratch) / name, card)
            # The PPO workloads need some reward adapter, and one will do for all.
            if len(folders) > 1 and (trained := next(Path(scratch).glob("ppo-*/1-reward/adapter"), None)):
                (folders.pop(0).path / "adapter").symlink_to(trained)
            runs = list(map(measure, folders))
            report(name, unit, stages[-1].get("batch_size", 0), runs[-1])


if __name__ == "__main__":
    main()
