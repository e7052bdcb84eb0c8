"""TRL's trainers, given the same text and the same adapter, compute the same loss and the same gradient."""

from collections import defaultdict

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from tests.workbench import conversations, disturb, dpo, gradient, grpo, pairs, relative_gap, reward, sft

PLAIN = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}


def turn(role, text):
    return [{"role": role, "content": text}]


def agree(stage, role, trainer, batch=None, update=None):
    loss = trainer.compute_loss(trainer.model, batch or trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    weights = dict(trainer.model.named_parameters())
    names = [f"base_model.model.{name}.lora_{side}.default.weight" for name in role.updates for side in "AB"]
    expected = torch.cat([weights[name].grad.flatten() for name in names])
    assert relative_gap(gradient(stage, update or (lambda: stage.update(1)))[: len(expected)], expected) < 1e-4
    return loss.item()


def test_the_sft_loss(job, model, tmp_path):
    rows = conversations(6)
    stage = job(sft(data=rows)).stage(tokens_per_pass=64)
    disturb(stage.policy)
    stage.export(tmp_path)
    data = [{"prompt": turn("user", row["prompt"]), "completion": turn("assistant", row["completion"])} for row in rows]
    trainer = SFTTrainer(
        model=PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model()), tmp_path, is_trainable=True),
        args=SFTConfig(tmp_path / "trl", **PLAIN),
        train_dataset=Dataset.from_list(data),
        processing_class=AutoTokenizer.from_pretrained(tmp_path),
    )
    expected = agree(stage, stage.policy, trainer)
    assert stage.update(1).metrics["loss"] == pytest.approx(expected, abs=1e-5)


def test_the_reward_loss(job, model, tmp_path):
    rows = pairs(6)
    stage = job(reward(data=rows, eval_data=pairs(2, seed=1))).stage(tokens_per_pass=64)
    disturb(stage.role)
    stage.export(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    base = AutoModelForSequenceClassification.from_pretrained(
        model(), num_labels=1, pad_token_id=tokenizer.pad_token_id
    )
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    trainer = RewardTrainer(
        model=PeftModel.from_pretrained(base, tmp_path, is_trainable=True),
        args=RewardConfig(tmp_path / "trl", **PLAIN),
        train_dataset=Dataset.from_list([{key: turn(roles[key], row[key]) for key in row} for row in rows]),
        processing_class=tokenizer,
    )
    expected = agree(stage, stage.role, trainer)
    assert stage.update(1).metrics["loss"] == pytest.approx(expected, abs=1e-5)


def test_the_dpo_loss(job, model, tmp_path):
    rows = pairs(6)
    stage = job(dpo(data=rows, beta=0.3)).stage(tokens_per_pass=64)
    disturb(stage.policy)
    stage.export(tmp_path)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    trainer = DPOTrainer(
        model=PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model()), tmp_path, is_trainable=True),
        ref_model=AutoModelForCausalLM.from_pretrained(model()),
        args=DPOConfig(tmp_path / "trl", beta=0.3, **PLAIN),
        train_dataset=Dataset.from_list([{key: turn(roles[key], row[key]) for key in row} for row in rows]),
        processing_class=AutoTokenizer.from_pretrained(tmp_path),
    )
    expected = agree(stage, stage.policy, trainer)
    assert stage.update(1).metrics["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("epochs", [1, 2], ids=["on policy", "after a step"])
def test_the_grpo_loss(job, model, tmp_path, epochs):
    stage = job(reward(), grpo(beta=0.3, temperature=0.8, ppo_epochs=epochs)).stage(tokens_per_pass=64)
    disturb(stage.policy)
    episodes, scores = stage.roll_out(stage.prepared.train[:2] * 4, 1), torch.tensor([1.0, 0, 0, 3, 2, 2, 2, 2.5])
    experience = stage.estimate_advantages(episodes, scores)
    disturb(stage.policy, 0.02 * (epochs - 1))
    stage.export(tmp_path)
    trainer = GRPOTrainer(
        model=PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model()), tmp_path, is_trainable=True),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=GRPOConfig(tmp_path / "trl", beta=0.3, temperature=0.8, num_generations=4, **PLAIN),
        train_dataset=Dataset.from_list([{"prompt": "unused"}] * 8),
        processing_class=AutoTokenizer.from_pretrained(tmp_path),
    )
    trainer.model.eval()
    groups, batch = scores.view(2, 4), defaultdict(list)
    for episode, numbers in zip(episodes, experience.numbers, strict=True):
        for name, ids in (("prompt", episode.prompt), ("completion", episode.reply)):
            batch[f"{name}_ids"].append(torch.tensor(ids).long())
            batch[f"{name}_mask"].append(torch.ones(len(ids)).long())
        batch["ref_per_token_logps"].append(numbers[:, 1])
        if epochs > 1:
            batch["old_per_token_logps"].append(numbers[:, 0])
    batch = {
        name: pad_sequence(rows, batch_first=True, padding_side="left" if "prompt" in name else "right")
        for name, rows in batch.items()
    }
    batch["advantages"] = ((groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()
    batch["num_items_in_batch"] = batch["completion_mask"].sum()
    reports = []

    def update():
        reports.append(stage.accumulate(experience, list(range(8))))
        stage.optimiser.step()

    expected = agree(stage, stage.policy, trainer, batch, update)
    assert reports[0]["loss"] == pytest.approx(expected, abs=1e-5)
    assert (reports[0]["clipped"] > 0) == (epochs > 1)
