"""The planner's arithmetic against the live tensors of real models."""

import random
from contextlib import contextmanager

import pytest

from benchmarks.live_bytes import LiveBytes
from benchmarks.tracing import trace
from onecard.pipeline.memory.activations import LAYOUTS
from onecard.pipeline.memory.moves import tensors_of
from onecard.pipeline.protocol import Card
from tests.workbench import dpo, grpo, ppo, reward, sft


def text(rng, length):
    return "".join(rng.choices("abcdefghijklmnop", k=length))


def stages(kind):
    """Rows of one length, which fill their passes: a prediction is for the worst pass that the plan allows."""
    rng = random.Random(0)
    talks = [{"prompt": text(rng, 1), "completion": text(rng, 118)} for _ in range(8)]
    pairs = [{"prompt": text(rng, 60), "chosen": text(rng, 58), "rejected": text(rng, 58)} for _ in range(8)]
    prompts = [{"prompt": text(rng, 100)} for _ in range(8)]
    rewarding = reward(steps=1, batch_size=1, data=pairs[:1], eval_size=0)
    return {
        "sft": [sft(data=talks, batch_size=8)],
        "reward": [reward(data=pairs, batch_size=8, steps=1, eval_data=[pairs[0] | {"chosen": "a"}])],
        "ppo": [rewarding, ppo(data=prompts, batch_size=8, max_new_tokens=12)],
        "dpo": [dpo(data=pairs, batch_size=8)],
        "grpo": [rewarding, grpo(data=prompts, batch_size=8, max_new_tokens=12)],
        "critic": [rewarding, ppo(data=prompts, batch_size=8, max_new_tokens=12, critic="adapter")],
    }[kind]


def measured_over_predicted(stage):
    """For each phase, with the context left out."""
    held = [*stage.optimiser.weights, *tensors_of(stage.backbone.model)]
    held += [each for state in stage.optimiser._inner.state.values() for each in state.values()]
    if hasattr(stage, "reference"):
        held += stage.reference.tensors()
    if hasattr(stage, "rewards"):
        held += stage.rewards.scorers[0].role.tensors()
    live, peaks, phase = LiveBytes(held), {}, stage.device.phase

    @contextmanager
    def watched(name):
        live.take_peak()
        with phase(name):
            yield
        peaks[name] = live.take_peak()

    stage.device.phase = watched
    with live:
        stage.update(1)
    predicted = stage.prepared.planner.footprint(stage.backbone.plan).phases
    return {name: peak / (predicted[name].total - predicted[name].context) for name, peak in peaks.items()}


@pytest.mark.parametrize(
    ("family", "kind", "recomputed"),
    [
        *((family, *case) for family in sorted(LAYOUTS) for case in [("sft", 0), ("reward", 2), ("ppo", 4)]),
        # These add up the same parts of a layer in other ways.
        *((family, *case) for family in ("llama", "gpt2") for case in [("sft", 4), ("critic", 1)]),
    ],
)
def test_a_packed_phase_stays_within_its_prediction_and_near_it(job, model, family, kind, recomputed):
    bench = job(*stages(kind), base=model(family, num_hidden_layers=4), template="none", lora={"rank": 4})
    ratios = measured_over_predicted(bench.stage(recomputed_layers=recomputed))
    assert max(ratios.values()) <= 1
    assert ratios["learn"] > 0.8


@pytest.mark.parametrize("family", sorted(LAYOUTS))
def test_kept_prompts_stay_within_their_prediction(job, model, family):
    stage = job(*stages("ppo"), base=model(family, num_hidden_layers=4), template="none", lora={"rank": 4}).stage()
    assert stage.backbone.plan.keeps_prompts
    ratios = measured_over_predicted(stage)
    assert 0.55 < max(ratios.values()) <= 1


def test_a_rollout_in_shifts_holds_one_cache_at_a_time(job, model):
    rewarding, learning = stages("ppo")
    data = [{"prompt": text(random.Random(number), 100 if number < 2 else 10)} for number in range(16)]
    bench = job(
        rewarding, learning | {"data": data, "batch_size": 16}, base=model(num_hidden_layers=4), template="none"
    )
    stage = bench.stage(rollout_rows=16, cache_tokens=2 * 113, prefill_tokens=113, folds_adapters=False)
    assert measured_over_predicted(stage)["rollout"] <= 1


@pytest.mark.parametrize("family", ["falcon", "gemma2", "mpt"])
@pytest.mark.parametrize(("kind", "recomputed"), [("sft", 0), ("reward", 4), ("ppo", 4)])
def test_a_padded_phase_stays_within_its_prediction(job, model, family, kind, recomputed):
    bench = job(*stages(kind), base=model(family, num_hidden_layers=4), template="none", lora={"rank": 4})
    ratios = measured_over_predicted(bench.stage(recomputed_layers=recomputed))
    assert max(ratios.values()) <= 1


@pytest.mark.parametrize(
    ("family", "kind", "stage", "settings"),
    [
        ("llama", "dpo", {}, {}),
        ("gpt2", "grpo", {"group_size": 2}, {}),
        ("llama", "sft", {"finetune": "full"}, {}),
        ("gpt2", "sft", {"finetune": "full", "optimizer": "adafactor"}, {"precision": "bf16"}),
        ("gemma", "reward", {"finetune": "full", "optimizer": "adamw_8bit"}, {}),
        ("qwen2", "critic", {"finetune": "full"}, {"precision": "bf16"}),
        ("llama", "sft", {"optimizer": "adafactor"}, {"lora": {"dropout": 0.1}, "quantization": "int8"}),
        ("llama", "ppo", {}, {"lora": {"targets": ["q_proj"]}, "added_tokens": [f"<{n}>" for n in range(99)]}),
    ],
)
@pytest.mark.parametrize("recomputed", [0, 4])
def test_other_settings_stay_within_their_prediction(job, model, family, kind, stage, settings, recomputed):
    *earlier, last = stages(kind)
    bench = job(*earlier, last | stage, base=model(family, num_hidden_layers=4), template="none", **settings)
    ratios = measured_over_predicted(bench.stage(recomputed_layers=recomputed))
    assert max(ratios.values()) <= 1
    assert ratios["learn"] > 0.6


@pytest.mark.parametrize("method", [ppo, grpo])
def test_a_gpus_stage_can_be_traced_without_one(job, method):
    card = Card(device="cuda", name="Turing", budget_bytes=11 * 2**30, capability=(7, 5))
    assert trace(job(method(reward={"function": "json"}), card=card).context(0).folder) > 0
