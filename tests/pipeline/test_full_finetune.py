"""A full fine-tune trains every weight as stock transformers would, and becomes the next stages' backbone."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from onecard.pipeline.errors import JobError
from tests.workbench import MERGE, SOME_IDS, gradient, logprobs_of, ppo, relative_gap, reward, sft, stock_logprobs

FULL = {"finetune": "full", "learning_rate": 1e-3}


@pytest.mark.parametrize("family", ["llama", "gemma", "gpt2", "opt", "phi", "falcon", "mpt"])
def test_the_gradient_is_the_stock_models(job, model, family):
    stage = job(sft(batch_size=1, **FULL), base=model(family)).stage(recomputed_layers=1, logit_rows=2)
    stock = AutoModelForCausalLM.from_pretrained(model(family))
    (row,) = stage.begin(1)[0].rows
    (-stock_logprobs(stock, row.ids)[row.read].mean()).backward()
    expected = torch.cat([weight.grad.flatten() for weight in stock.parameters()])
    assert relative_gap(gradient(stage, lambda: stage.update(1)), expected) < 1e-4


@pytest.mark.parametrize(("family", "precision"), [("llama", "bf16"), ("gpt2", "fp32"), ("falcon", "fp32")])
def test_every_stage_can_be_one(job, model, family, precision):
    stages = sft(**FULL), reward(**FULL), ppo(critic="adapter", **FULL), MERGE, MERGE | {"export": "reward"}
    bench = job(*stages, base=model(family), precision=precision, template="chatml", added_tokens=["<new>"])
    results = bench.run()
    assert max(result.metrics["reload_gap"] for result in results) < (1e-4 if precision == "fp32" else 0.05)
    first, second = bench.series(2, "kl")
    assert abs(first) < (1e-5 if precision == "fp32" else 0.01) < abs(second)
    after_sft, after_ppo, merged = (
        AutoModelForCausalLM.from_pretrained(bench.folder / name / "model") for name in ("1-sft", "3-ppo", "4-merge")
    )
    torch.testing.assert_close(merged.state_dict(), after_ppo.state_dict())
    assert not torch.equal(after_sft.get_input_embeddings().weight, after_ppo.get_input_embeddings().weight)
    assert AutoModelForSequenceClassification.from_pretrained(bench.folder / "5-merge/model").score.out_features == 1


def test_later_adapters_sit_on_the_new_backbone_and_share_it(job):
    bench = job(sft(**FULL), reward(), ppo(), MERGE, quantization="nf4", added_tokens=[f"<{n}>" for n in range(9)])
    stage = bench.stage(2)
    assert not stage.prepared.planner.work.guests
    assert not stage.role.rows  # The added tokens have been trained, and must not start from the mean again.
    bench.run()
    config = json.loads((bench.folder / "3-ppo/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "1-sft/model"


def test_it_starts_from_all_that_an_adapter_has_learnt(job):
    bench = job(sft(), sft(**FULL), template="chatml")
    stage = bench.stage()
    stock = AutoPeftModelForCausalLM.from_pretrained(bench.folder / "1-sft/adapter")
    torch.testing.assert_close(logprobs_of(stage, stage.role, SOME_IDS), stock_logprobs(stock, SOME_IDS))


def test_a_reward_adapter_from_before_it_keeps_the_old_backbone(job):
    (guest,) = job(reward(), sft(**FULL), ppo()).stage().prepared.planner.work.guests
    assert guest.learnt.base.stage is None


def test_it_cannot_be_quantised(job):
    with pytest.raises(JobError, match="none can be quantised"):
        job(sft(**FULL), quantization="nf4")


def test_an_earlier_jobs_model_is_named_by_its_place_among_the_artifacts(job):
    first = job(sft(steps=1, **FULL))
    first.run()
    found = {"models": {"earlier:policy": str(first.folder / "1-sft/model")}}
    second = job(sft(steps=1, policy={"job": "earlier"}), found=found)
    second.run()
    config = json.loads((second.folder / "1-sft/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == f"{first.folder.name}/1-sft/model"
