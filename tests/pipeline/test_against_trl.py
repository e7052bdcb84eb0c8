"""TRL's trainers, given the same text and the same adapter, compute the same loss and the same gradient."""

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl import RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from tests.workbench import conversations, disturb, gradient, pairs, relative_gap, reward, sft

PLAIN = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}


def turn(role, text):
    return [{"role": role, "content": text}]


def agree(stage, role, trainer):
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    weights = dict(trainer.model.named_parameters())
    names = [f"base_model.model.{name}.lora_{side}.default.weight" for name in role.updates for side in "AB"]
    expected = torch.cat([weights[name].grad.flatten() for name in names])
    assert relative_gap(gradient(stage, lambda: stage.update(1))[: len(expected)], expected) < 1e-4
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
