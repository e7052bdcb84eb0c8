"""The ppo-7b workload on TRL 1.12, the last release with PPO: `python -m benchmarks.trl_ppo`.

It is installed apart, as docs/benchmarks.md shows. It gets 11 GiB beside its CUDA context, and the cheapest critic that
it allows, a head on the reward model's trunk: with a critic of its own it does not fit at any batch size.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    TrainerCallback,
)
from trl.experimental.ppo import PPOConfig, PPOTrainer

from benchmarks.random_models import SHAPES, build

GIB = 2**30
UPDATES = 3
ON_GPU = torch.cuda.is_available()


class HeadOnly(nn.Module):
    base_model_prefix = "model"

    def __init__(self, reward: nn.Module) -> None:
        super().__init__()
        self.model = reward.model
        self.score = nn.Linear(reward.config.hidden_size, 1, device=reward.device, dtype=reward.dtype)


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ends.append(time.perf_counter())


def episodes_per_second(folder: Path, output: str, episodes: int, per_pass: int) -> float:
    loading = {}
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(11 * GIB / torch.cuda.mem_get_info()[1])
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
        loading = {"device_map": 0, "quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4)}
    policy = AutoModelForCausalLM.from_pretrained(folder, **loading)
    policy.gradient_checkpointing_enable()
    reward = AutoModelForSequenceClassification.from_pretrained(folder, **loading).requires_grad_(False)
    prompts = Dataset.from_dict({"input_ids": torch.randint(4, 260, (UPDATES * episodes, 128)).tolist()})
    settings = PPOConfig(
        output,
        total_episodes=len(prompts),
        response_length=128,
        num_ppo_epochs=1,
        local_rollout_forward_batch_size=episodes,
        per_device_train_batch_size=per_pass,
        gradient_accumulation_steps=episodes // per_pass,
        num_sample_generations=0,
        save_strategy="no",
        disable_tqdm=True,
        bf16=ON_GPU,
        use_cpu=not ON_GPU,
    )
    stopwatch = Stopwatch()
    trainer = PPOTrainer(
        settings,
        AutoTokenizer.from_pretrained(folder, padding_side="left"),
        policy,
        ref_model=None,
        reward_model=reward,
        value_model=HeadOnly(reward),
        train_dataset=prompts,
        eval_dataset=prompts,
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[stopwatch],
    )
    # TRL casts a 4-bit model's norms to fp32, and its own generation then fails on them.
    for module in policy.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.to(torch.bfloat16)
    trainer.train()
    return (UPDATES - 1) * episodes / (stopwatch.ends[-1] - stopwatch.ends[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=list(SHAPES), default="vicuna-7b")
    parser.add_argument("--episodes", type=int, default=16, help="in an update, all rolled out together")
    parser.add_argument("--per-pass", type=int, default=4, help="episodes in a learning pass")
    parser.add_argument("--weights", type=Path, help="a folder that keeps the random weights between runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.weights or Path(scratch)) / arguments.shape
        build(arguments.shape, folder)
        rate = episodes_per_second(folder, scratch, arguments.episodes, arguments.per_pass)
    print(f"TRL: {rate:.2f} episodes/s, {torch.cuda.max_memory_reserved() / GIB:.2f} GiB beside its context")


if __name__ == "__main__":
    main()
