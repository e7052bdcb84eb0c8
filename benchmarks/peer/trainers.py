"""A stage's order, carried out by TRL's trainer of that kind, as a process. `launching.py` starts it."""

import argparse
import copy
import json
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    TrainerCallback,
    set_seed,
)

from onecard.pipeline.memory.device import DTYPES
from onecard.pipeline.protocol import Result, StageFolder, Stepped
from onecard.pipeline.run_stage import keep_freed_memory


def _any_rule(completions: list[str], **_: object) -> list[float]:
    return [len(completion) for completion in completions]


class Peer:
    def __init__(self, folder: StageFolder, rows_a_pass: int) -> None:
        self.folder, self.order, self.rows_a_pass = folder, folder.read_order(), rows_a_pass
        self.job, self.stage = self.order.job, self.order.job.stages[self.order.index]
        self.data = json.loads((folder.path / "rows.json").read_text())
        self.on_gpu = self.order.card.device == "cuda"
        set_seed(self.stage.seed)
        if self.on_gpu:
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, self.order.card.budget_bytes / total))
        else:
            keep_freed_memory()

    def sft(self):
        return trl.SFTTrainer(self.policy(), trl.SFTConfig(**self.settings()), **self.inputs("CAUSAL_LM"))

    def reward(self):
        held_out = Dataset.from_list(self.data["held_out"]) if self.data["held_out"] else None
        settings = trl.RewardConfig(**self.settings(), max_length=self.stage.max_length)
        return trl.RewardTrainer(self.scorer(), settings, eval_dataset=held_out, **self.inputs("SEQ_CLS"))

    def dpo(self):
        settings = trl.DPOConfig(**self.settings(), beta=self.stage.beta)
        return trl.DPOTrainer(self.policy(), args=settings, **self.inputs("CAUSAL_LM"))

    def grpo(self):
        stage = self.stage
        sampling = {"num_generations": stage.group_size, "max_completion_length": stage.max_new_tokens}
        settings = trl.GRPOConfig(**self.settings(), **sampling, beta=stage.beta)
        return trl.GRPOTrainer(self.policy(), _any_rule, settings, **self.inputs("CAUSAL_LM"))

    def ppo(self):
        from trl.experimental.ppo import PPOConfig, PPOTrainer

        stage, policy, reward = self.stage, self.policy(), self.scorer().requires_grad_(False)
        if stage.critic == "adapter":
            critic = get_peft_model(self.scorer(), self.lora("SEQ_CLS")).base_model.model
        else:  # The cheapest that TRL allows: a head of its own on the reward model's trunk.
            critic = copy.copy(reward)
            critic._modules = reward._modules | {"score": copy.deepcopy(reward.score).requires_grad_()}
        settings = PPOConfig(
            **self.settings(),
            total_episodes=self.data["steps"] * stage.batch_size,
            local_rollout_forward_batch_size=stage.batch_size,
            response_length=stage.max_new_tokens,
            num_ppo_epochs=stage.ppo_epochs,
            kl_coef=stage.beta,
            temperature=stage.temperature,
            stop_token="eos",
            missing_eos_penalty=stage.missing_eos_penalty,
            num_sample_generations=0,
        )
        prompts = Dataset.from_dict(
            {"input_ids": self.tokenizer([row["prompt"] for row in self.data["train"]]).input_ids}
        )
        self.tokenizer.padding_side = "left"
        if self.on_gpu:
            policy.gradient_checkpointing_enable()
        models = {"model": policy, "ref_model": None, "reward_model": reward, "value_model": critic}
        inputs = self.inputs("CAUSAL_LM") | {"train_dataset": prompts, "eval_dataset": prompts}
        trainer = PPOTrainer(args=settings, **models, **inputs)
        # It widens a quantised model's norms, and `generate` then fails on them.
        for name, weight in policy.named_parameters():
            if "norm" in name:
                weight.data = weight.data.to(DTYPES[self.job.precision])
        return trainer

    def settings(self) -> dict:
        return {
            "output_dir": str(self.folder.path / "trl"),
            "per_device_train_batch_size": self.rows_a_pass,
            "gradient_accumulation_steps": self.stage.batch_size // self.rows_a_pass,
            "max_steps": self.data["steps"],
            "learning_rate": self.stage.peak_rate,
            "seed": self.stage.seed,
            "bf16": self.job.precision == "bf16",
            "fp16": self.job.precision == "fp16",
            "use_cpu": not self.on_gpu,
            "gradient_checkpointing": self.on_gpu,
            "report_to": "none",
            "save_strategy": "no",
            "disable_tqdm": True,
        }

    def inputs(self, task: str) -> dict:
        rows = Dataset.from_list(self.data["train"])
        return {"train_dataset": rows, "processing_class": self.tokenizer, "peft_config": self.lora(task)}

    def lora(self, task: str) -> LoraConfig:
        lora = self.job.lora
        return LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear", task_type=task)

    @cached_property
    def tokenizer(self):
        tokenizer = AutoTokenizer.from_pretrained(self.order.inputs.models[self.job.model_name])
        if tokenizer.pad_token in (None, tokenizer.eos_token):
            tokenizer.pad_token = "~"  # TRL finds padding by its id, so that must not be the end token's.
        return tokenizer

    def policy(self):
        return self._load(AutoModelForCausalLM, "sft")

    def scorer(self):
        labels = {"num_labels": 1, "pad_token_id": self.tokenizer.pad_token_id}
        return self._load(AutoModelForSequenceClassification, "reward", **labels)

    def _load(self, auto_class, maker: str, **more):
        """What an earlier stage of that kind merged, or else the job's model."""
        base, dtype = self.order.inputs.models[self.job.model_name], DTYPES[self.job.precision]
        if self.job.quantization == "nf4":
            four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
            more["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_compute_dtype=dtype, **four_bits
            )
        source = next(self.folder.path.parent.glob(f"*-{maker}/model"), base)
        return auto_class.from_pretrained(source, dtype=dtype, device_map=self.order.card.device, **more)


class Finished(Exception):
    """TRL's PPO ignores a callback that asks it to stop."""


class Reporting(TrainerCallback):
    """A step's time is that since the last one's end. Saving a snapshot is off the clock."""

    def __init__(self, peer: Peer, model, snapshots: bool) -> None:
        self.peer, self.model, self.snapshots = peer, model, snapshots

    def on_train_begin(self, args, state, control, **_):
        self.since = time.perf_counter()

    def on_step_end(self, args, state, control, **_):
        if self.peer.on_gpu:
            torch.cuda.synchronize()
        metrics = {"seconds": time.perf_counter() - self.since}
        self.peer.folder.append_event(Stepped(step=state.global_step, metrics=metrics))
        if self.snapshots:
            self.model.save_pretrained(self.peer.folder.path / "snapshots" / str(state.global_step))
        if self.peer.folder.finishes_after(state.global_step):
            raise Finished
        self.since = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows-a-pass", type=int, required=True)
    parser.add_argument("--snapshots", action="store_true")
    arguments = parser.parse_args()
    peer = Peer(StageFolder(arguments.folder), arguments.rows_a_pass)
    trainer = getattr(peer, peer.stage.kind)()
    model = trainer.model.policy if peer.stage.kind == "ppo" else trainer.model
    trainer.add_callback(Reporting(peer, model, arguments.snapshots))
    with suppress(Finished):
        trainer.train()
    judged = peer.stage.kind == "reward" and peer.data["held_out"]
    metrics = {"eval_accuracy": trainer.evaluate()["eval_accuracy"]} if judged else {}
    if peer.order.index < len(peer.job.stages) - 1:
        model.merge_and_unload().save_pretrained(peer.folder.path / "model")
    peer.folder.write_result(Result(metrics=metrics, artifacts=[]))


if __name__ == "__main__":
    main()
