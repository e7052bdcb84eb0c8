"""The jobs whose speed is measured. Lengths include the end token."""

import random
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.random_models import words

ANY_RULE = {"function": "json"}


@dataclass(frozen=True)
class Workload:
    unit: str
    stages: list[dict]
    """The last one is measured."""
    shape: str = "vicuna-7b"
    settings: dict = field(default_factory=lambda: {"quantization": "nf4"})
    peer_stage: dict = field(default_factory=dict)
    """What TRL's last stage needs in order to run at all."""


def workloads(classifier: Path, steps: int) -> dict[str, Workload]:
    rng = random.Random(0)

    def sft(lengths: list[int]) -> dict:
        rows = [{"prompt": words(rng, 1), "completion": words(rng, length - 2)} for length in lengths]
        return {"kind": "sft", "data": rows, "batch_size": 16}

    def on_pairs(kind: str, batch_size: int) -> dict:
        lengths = {"prompt": 256, "chosen": 127, "rejected": 127}
        rows = [{name: words(rng, length) for name, length in lengths.items()} for _ in range(batch_size * steps)]
        return {"kind": kind, "data": rows, "steps": steps, "batch_size": batch_size, "eval_size": 0}

    def on_prompts(kind: str, batch_size: int, length: int, new_tokens: int, **more: object) -> dict:
        rows = [{"prompt": words(rng, length)} for _ in range(batch_size * steps)]
        return {
            "kind": kind,
            "data": rows,
            "steps": steps,
            "batch_size": batch_size,
            "max_new_tokens": new_tokens,
        } | more

    def large_ppo(*stages: dict, **settings: str) -> Workload:
        # TRL keeps a whole rollout's logits.
        return Workload(
            "episodes", [*stages], settings={"quantization": "nf4"} | settings, peer_stage={"batch_size": 16}
        )

    scorer, ppo = on_pairs("reward", 2) | {"steps": 1}, on_prompts("ppo", 64, 128, 128)
    ragged = [min(512, max(16, int(150 * rng.lognormvariate(0, 0.7)))) for _ in range(64 * steps)]
    return {
        "ppo-7b": large_ppo(scorer, ppo),
        "ppo-7b-fp16": large_ppo(scorer, ppo, precision="fp16"),  # The path of a card older than Ampere.
        "ppo-7b-critic": large_ppo(scorer, ppo | {"critic": "adapter"}),
        "ppo-7b-visitor": large_ppo(ppo | {"reward": {"model": str(classifier)}}),
        "sft-ragged": Workload("tokens", [sft(ragged)]),
        "sft-full": Workload("tokens", [sft([512] * 16 * steps)]),
        "reward-7b": Workload("pairs", [on_pairs("reward", 16)]),
        "dpo-7b": Workload("pairs", [on_pairs("dpo", 16)]),
        "grpo-7b": Workload("episodes", [on_prompts("grpo", 64, 128, 128, reward=ANY_RULE)]),
        "ppo-uneven": Workload("episodes", [scorer, on_prompts("ppo", 16, 32, 256)], "small-terse", {}),
        "ppo-long-prompts": Workload("episodes", [scorer, on_prompts("ppo", 4, 1000, 2)], "small", {}),
        "dpo-small": Workload("pairs", [on_pairs("dpo", 4)], "small", {}),
        "grpo-small": Workload("episodes", [on_prompts("grpo", 16, 128, 64, reward=ANY_RULE)], "small", {}),
    }
