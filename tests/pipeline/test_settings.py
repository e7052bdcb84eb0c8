"""Each setting takes effect, and has the effect that the stock libraries give it."""

import json
import math

import pytest
import torch
from bitsandbytes.nn import Linear4bit
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from onecard.pipeline.data.splits import subset
from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.forecast import forecast
from onecard.pipeline.spec import Sft
from onecard.pipeline.train.optimiser import learning_rate
from tests.workbench import (
    MERGE,
    SOME_IDS,
    conversations,
    disturb,
    gradient,
    logprobs_of,
    ppo,
    relative_gap,
    reward,
    sft,
    stock_logprobs,
)


def first_gradient(stage):
    disturb(stage.role)
    return gradient(stage, lambda: stage.update(1))


@pytest.mark.parametrize(
    ("family", "targets", "saved"),
    [("llama", ["q_proj", "v_proj"], ["q_proj", "v_proj"]), ("gpt2", "mlp.c_proj", ["mlp.c_proj"])],
)
@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_rank_alpha_and_targets(job, model, family, targets, saved, quantization):
    lora = {"rank": 4, "alpha": 12, "targets": targets}
    bench = job(sft(), reward(steps=1), ppo(), base=model(family), lora=lora, quantization=quantization)
    bench.run()
    config = json.loads((bench.folder / "3-ppo/adapter/adapter_config.json").read_text())
    tensors = load_file(bench.folder / "3-ppo/adapter/adapter_model.safetensors")
    assert (config["r"], config["lora_alpha"], sorted(config["target_modules"])) == (4, 12, saved)
    assert len(tensors) == 2 * 2 * len(saved)
    assert all(tensor.any() for tensor in tensors.values())
    assert bench.stage(0).prepared.planner.work.role_parameters == sum(map(torch.numel, tensors.values()))


def test_a_target_that_the_model_lacks_is_refused_with_those_that_it_has(job):
    bench = job(sft(), lora={"targets": ["c_attn"]})
    with pytest.raises(JobError, match=r"no 'c_attn' to adapt\. They have self_attn\.q_proj"):
        forecast(bench.job, bench.report.facts, bench.card)


@pytest.mark.parametrize("targets", [[], ["up_proj"]])
def test_an_adapters_gradient_is_pefts(job, model, tmp_path, targets):
    stage = job(sft(batch_size=1), lora={"targets": targets}).stage(recomputed_layers=1)
    ours = first_gradient(stage)
    stage.export(tmp_path)
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model()), tmp_path, is_trainable=True)
    (row,) = stage.begin(1)[0].rows
    (-stock_logprobs(stock, row.ids)[row.read].mean()).backward()
    assert relative_gap(ours, torch.cat([w.grad.flatten() for w in stock.parameters() if w.requires_grad])) < 1e-4


def test_dropout_is_the_same_when_recomputed_and_is_off_outside_training(job):
    plain, bench = job(sft()).stage(), job(sft(), lora={"dropout": 0.5})
    kept, recomputed = bench.stage(), bench.stage(recomputed_layers=2)
    without, *dropped = map(first_gradient, (plain, kept, recomputed))
    assert relative_gap(*dropped) < 1e-5 < 0.1 < relative_gap(dropped[0], without)
    assert torch.equal(logprobs_of(kept, kept.role, SOME_IDS), logprobs_of(plain, plain.role, SOME_IDS))
    assert job(reward(), ppo(), lora={"dropout": 0.5}).stage().role.dropout == 0


def test_dropouts_gradient_is_its_losss_slope(job):
    stage = job(sft(), lora={"dropout": 0.3}).stage()
    direction, weights = first_gradient(stage), stage.optimiser.weights
    start, losses = torch.nn.utils.parameters_to_vector(weights).detach(), []
    stage.optimiser.step = stage.optimiser.discard_gradients
    for size in (0.01, -0.01):
        torch.nn.utils.vector_to_parameters(start + size * direction / direction.norm(), weights)
        losses.append(stage.update(1).metrics["loss"])
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(direction.norm().item(), rel=0.01)


@pytest.mark.parametrize(("kind", "double"), [("nf4", True), ("nf4", False), ("fp4", True)])
def test_four_bits_are_what_transformers_would_load(job, model, kind, double):
    stage = job(sft(), quantization=kind, double_quantization=double).stage()
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double)
    stock = AutoModelForCausalLM.from_pretrained(model(), quantization_config=config, device_map="cpu").train()
    torch.testing.assert_close(logprobs_of(stage, stage.role, SOME_IDS), stock_logprobs(stock, SOME_IDS))
    states = [layer.weight.quant_state for layer in stage.backbone.model.modules() if isinstance(layer, Linear4bit)]
    assert {(state.quant_type, state.nested) for state in states} == {(kind, double)}


def test_eight_bits_take_a_byte_a_weight_and_are_closer_than_four(job):
    stages = {kind: job(sft(), quantization=kind).stage() for kind in ("none", "int8", "nf4")}
    exact, eight, four = (logprobs_of(stage, stage.role, SOME_IDS) for stage in stages.values())
    assert 0 < relative_gap(eight, exact) < relative_gap(four, exact) / 4
    assert {each.frozen.weight.dtype for each in stages["int8"].backbone.projections.values()} == {torch.int8}


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "int8"), ("falcon", "int8"), ("llama", "fp4")])
def test_the_whole_pipeline_in_other_formats(job, model, family, kind):
    results = job(sft(), reward(), ppo(), MERGE, base=model(family), quantization=kind).run()
    assert max(result.metrics["reload_gap"] for result in results) < 1e-4


@pytest.mark.parametrize(
    ("optimizer", "bytes_a_weight"), [("adamw", 8), ("adamw_8bit", 2), ("paged_adamw_8bit", 2), ("adafactor", 0.3)]
)
def test_each_optimiser_learns_keeps_its_own_kind_of_state_and_resumes(job, optimizer, bytes_a_weight):
    bench = job(sft(optimizer=optimizer, batch_size=12))
    stage, resumed = bench.stage(), bench.stage()
    losses = [stage.update(step).metrics["loss"] for step in (1, 2, 3)]
    assert losses[2] < losses[0] - 0.2
    saved = stage.optimiser.state()
    kept = [each for state in saved["states"] for key, each in state.items() if key != "step" and "qmap" not in key]
    size = sum(each.nbytes for each in kept if torch.is_tensor(each)) / sum(map(torch.numel, saved["weights"]))
    assert size == pytest.approx(bytes_a_weight, rel=0.1)
    assert getattr(stage.optimiser._inner, "is_paged", False) == optimizer.startswith("paged")

    resumed.optimiser.keep_moments_on_host()
    resumed.optimiser.restore(saved)
    for each in (stage, resumed):
        each.update(4)
    assert all(map(torch.equal, stage.optimiser.weights, resumed.optimiser.weights))


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "constant", "warmup": 0.5}, [0.5, 1, 1, 1]),
        ({"schedule": "cosine", "warmup": 0}, [(1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]),
        ({"warmup": 3}, [1 / 3, 2 / 3, 1, 0.5]),
    ],
)
def test_the_schedule_and_the_warm_up(job, settings, rates):
    bench = job(sft(steps=4, batch_size=1, learning_rate=1e-3, **settings))
    bench.run()
    assert bench.series(0, "learning_rate") == pytest.approx([1e-3 * rate for rate in rates])


def test_a_warm_up_that_would_never_end_is_refused(job):
    bench = job(sft(warmup=100))
    with pytest.raises(JobError, match="warmup of sft is 100 steps, and the stage has only 2"):
        forecast(bench.job, bench.report.facts, bench.card)


def test_a_full_fine_tune_has_a_lower_default_rate():
    assert [learning_rate(Sft(data="d", finetune=how), 1, 1) for how in ("lora", "full")] == pytest.approx([2e-4, 2e-5])


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit", "adafactor"])
def test_weight_decay(job, optimizer):
    stage = job(sft(weight_decay=10, learning_rate=0.01, optimizer=optimizer)).stage()
    down = stage.optimiser.weights[0]  # It has no gradient while its other half is zero.
    before = down.detach().clone()
    stage.update(1)
    torch.testing.assert_close(down, 0.9 * before)


@pytest.mark.parametrize(("stage", "held_out"), [(sft(eval_size=0.25), 3), (sft(eval_size=5), 5), (sft(), 0)])
def test_the_held_out_size(job, stage, held_out):
    bench = job(stage)
    assert (bench.report.data[0].used, bench.report.data[0].held_out) == (12 - held_out, held_out)
    assert ("eval_loss" in bench.run()[0].metrics) == bool(held_out)


def test_a_reward_stage_holds_out_a_tenth_unless_told_not_to(job):
    assert [report.held_out for report in job(reward(), reward(eval_size=0)).report.data.values()] == [3, 0]


def test_a_subset_follows_from_the_seed_and_is_drawn_from_the_whole_file(job):
    stages = [sft(data=conversations(50), max_rows=5, seed=seed) for seed in (1, 1, 2)]
    first, same, other = ([each.source for each in job(stage).stage().prepared.train] for stage in stages)
    assert (len(first), first == same, first == other) == (5, True, False)
    picked = subset(iter(range(10_000)), 1000, seed=0)
    assert picked == sorted(set(picked))
    assert sum(picked) / 1000 == pytest.approx(5000, abs=300)


def test_the_baseline_is_taken_from_every_score(job):
    plain, shifted = (job(reward(), ppo(reward_baseline=level, steps=1)).run()[1].metrics for level in (0, 2.5))
    assert shifted["reward"] == pytest.approx(plain["reward"] - 2.5)


def test_a_report_marks_the_learnt_part_of_an_example(job):
    talk = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    pair = {"prompt": "a", "chosen": "yes", "rejected": "yuck"}
    rows = [{"messages": talk}, {"prompt": "x" * 50, "completion": "y"}, {"prompt": "a", "completion": "y" * 50}]
    reports = job(sft(data=rows, max_length=50), reward(data=[pair]), ppo(data=[pair])).report.data
    shown = [
        "".join(f"[{span.text}]" if span.learnt else span.text for span in row.spans)
        for report in reports.values()
        for row in report.example
    ]
    assert shown == [
        "<s>User: a\nAssistant:[ b</s>]User: c\nAssistant:[ d</s>]",
        "<s>User: a\nAssistant:[ yes</s>]",
        "<s>User: a\nAssistant:[ yuck</s>]",
        "<s>User: a\nAssistant:",
    ]
    assert (reports[0].used, reports[0].cut, reports[0].skipped) == (2, 1, {"no reply starts within max_length": 1})
