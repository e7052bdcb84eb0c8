"""Plans, precisions, quantisation and interruptions change nothing that they should not."""

import pytest
import torch
from bitsandbytes.nn import Linear4bit

from onecard.pipeline.errors import JobError
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.stages.kinds import run
from onecard.pipeline.stopping import Stopped
from onecard.pipeline.train.fitting import Fitting
from onecard.pipeline.train.loop import Loop
from tests.workbench import MERGE, conversations, disturb, dpo, gradient, grpo, ppo, relative_gap, reward, sft

TIGHT = {"tokens_per_pass": 90, "recomputed_layers": 2, "logit_rows": 3, "rollout_rows": 3, "prefill_tokens": 50}
ON_HOST = {"moments_on_host": True, "embeddings_on_host": True, "activations_on_host": True, "streamed_layers": 1}
BUSY_PPO = ppo(steps=4, ppo_epochs=2, minibatch_size=3, critic="adapter", adaptive_kl=True, kl_horizon=8)


def loop(stage):
    prepared, context = stage.prepared, stage.context
    fitting = Fitting(prepared.planner, prepared.plan, stage.device, context.folder)
    return Loop(stage, stage.stage, fitting, context.folder, context.stop)


def weights(stage):
    return torch.cat([weight.detach().flatten() for weight in stage.optimiser.weights])


@pytest.mark.parametrize(
    "stages",
    [[sft(batch_size=7)], [reward(batch_size=7)], [reward(), ppo()], [reward(), ppo(critic="adapter")]],
    ids=["sft", "reward", "ppo", "ppo with a critic adapter"],
)
def test_any_plan_gives_the_same_gradient(job, stages):
    bench, gradients = job(*stages, template="chatml"), []
    for plan in ({"packed": False}, {}, TIGHT, TIGHT | ON_HOST, TIGHT | {"packed": False}):
        stage = bench.stage(**plan)
        disturb(stage.policy if hasattr(stage, "policy") else stage.role)
        gradients.append(gradient(stage, lambda stage=stage: stage.update(1)))
    assert max(relative_gap(other, gradients[0]) for other in gradients[1:]) < 1e-4


def test_a_recomputed_layer_runs_with_its_own_role_whatever_ran_since(job):
    stage = job(reward(), ppo()).stage(recomputed_layers=2)
    disturb(stage.policy)
    rows = [stage.prepared.train[0].rows[0]]

    def policy_gradient(*in_between):
        states = stage.backbone.states(stage.policy, rows)
        for role in in_between:
            stage.backbone.states(role, rows)
        return torch.autograd.grad(states.square().sum(), stage.policy.tensors()[0])[0]

    assert torch.equal(policy_gradient(stage.rewards.scorers[0].role), policy_gradient())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_what_is_trained_is_fp32_while_the_matmuls_are_not(job, precision):
    stage = job(sft(learning_rate=1e-5), precision=precision).stage()
    disturb(stage.policy, size=0.1)
    assert stage.backbone.states(stage.policy, stage.prepared.train[0].rows).element_size() == 2
    assert gradient(stage, lambda: stage.update(1)).dtype == torch.float32
    before = weights(stage)
    stage.update(1)
    saved = stage.optimiser.state()
    assert {tensor.dtype for tensor in (*saved["weights"], *saved["states"][0].values())} == {torch.float32}
    assert (weights(stage) - before).abs().median().item() == pytest.approx(1e-5, rel=0.01)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_whole_pipeline_on_four_bits(job, precision):
    bench = job(sft(), reward(), ppo(), MERGE, quantization="nf4", precision=precision)
    results = bench.run()
    assert bench.series(2, "kl")[0] == pytest.approx(0, abs=1e-5 if precision == "fp32" else 0.01)
    assert [result.metrics["skipped_steps"] for result in results[:3]] == [0, 0, 0]
    # The merge goes into the base's own weights, so it differs from the model as trained, and says by how much.
    assert results[3].metrics["drift"] > 3 * results[3].metrics["reload_gap"]


def test_four_bit_layers_still_pass_gradients_after_a_rollout(job, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    stage = job(reward(), ppo(), quantization="nf4").stage()
    quantized = [module for module in stage.backbone.model.modules() if isinstance(module, Linear4bit)]
    disturb(stage.policy)
    rows = [stage.prepared.train[0].rows[0]]

    def first_layers_gradient():
        return torch.autograd.grad(stage.backbone.states(stage.policy, rows).sum(), stage.policy.tensors()[0])[0]

    before = first_layers_gradient()
    stage.roll_out(stage.prepared.train, step=1)
    assert len(quantized) == 14
    assert before.any()
    assert torch.equal(first_layers_gradient(), before)


@pytest.mark.parametrize(
    "stages",
    [[sft(steps=5, batch_size=5)], [reward(steps=4)], [reward(), BUSY_PPO], [dpo(steps=3)], [reward(), grpo(steps=3)]],
    ids=["sft", "reward", "ppo", "dpo", "grpo"],
)
def test_a_stage_stopped_at_every_step_ends_bit_for_bit_as_an_unbroken_one(job, stages):
    unbroken, broken, last = job(*stages), job(*stages), len(stages) - 1
    expected = unbroken.run()[-1]
    broken.run(last)
    for _ in range(stages[-1]["steps"]):
        context = broken.context(last)
        context.stop.set()
        with pytest.raises(Stopped):
            run(context)
        assert context.folder.read_result() is None
    assert broken.run()[-1].artifacts == expected.artifacts
    assert broken.series(last, "loss") == unbroken.series(last, "loss")


def test_checkpoints_come_as_often_as_asked_and_always_at_the_end(job):
    bench = job(sft(steps=5, checkpoint_every=2))
    bench.run()
    assert [event.step for event in bench.events(0, "checkpoint")] == [2, 4, 5]


def run_out_of_memory(monkeypatch, when):
    original = Backbone.states

    def states(backbone, role, rows):
        if when(backbone):
            raise torch.OutOfMemoryError
        return original(backbone, role, rows)

    monkeypatch.setattr(Backbone, "states", states)


def test_an_update_that_is_redone_first_restores_its_state(job, monkeypatch):
    clean, troubled = job(reward(), BUSY_PPO | {"steps": 1}), job(reward(), BUSY_PPO | {"steps": 1})
    stage = troubled.stage()
    first_plan = stage.backbone.plan
    expected = clean.stage(**vars(stage.prepared.planner.shrink(first_plan)))
    loop(expected).run()

    # Two minibatches have been applied, and the third has half its gradient.
    def midway(backbone):
        now = backbone.plan == first_plan and stage.optimiser.applied == 2
        if now := now and stage.policy.tensors()[0].grad is not None:
            stage.controls["spread"] *= 2  # Under another plan, it would differ by rounding.
        return now

    run_out_of_memory(monkeypatch, midway)
    loop(stage).run()
    assert "ran out of memory" in troubled.events(1, "note")[0].message
    assert torch.equal(weights(stage), weights(expected))
    assert stage.controls == expected.controls


def test_memory_that_no_plan_can_find_fails_the_stage(job, monkeypatch):
    run_out_of_memory(monkeypatch, lambda backbone: True)
    with pytest.raises(JobError, match="even with the smallest plan"):
        job(sft()).run()


def test_an_overflowing_step_is_skipped_and_counted(job):
    stage = job(sft(steps=3), precision="fp16").stage()
    before = weights(stage)
    hook = stage.policy.tensors()[1].register_hook(lambda grad: grad + torch.inf)
    stage.update(1)
    assert torch.equal(weights(stage), before)
    hook.remove()
    assert loop(stage).run()["skipped_steps"] == 1
    assert weights(stage).isfinite().all()


@pytest.mark.parametrize("steps", [2, 100])
def test_lasting_nan_fails_the_stage(job, steps):
    stage = job(sft(steps=steps)).stage()
    disturb(stage.policy, size=torch.nan)
    with pytest.raises(JobError, match="NaN or infinite"):
        loop(stage).run()


def test_evaluations_come_as_often_as_asked(job):
    bench = job(sft(steps=9, eval_every=4, eval_data=conversations(4, seed=1)))
    bench.run()
    losses = {
        event.step: event.metrics["eval_loss"] for event in bench.events(0, "step") if "eval_loss" in event.metrics
    }
    assert list(losses) == [4, 8, 9]
    assert losses[9] < losses[4]


def test_a_stage_that_is_told_to_finish_ends_as_a_shorter_one_would(job):
    steady = {"schedule": "constant", "warmup": 0, "eval_size": 2}
    long, short = job(sft(steps=50, **steady)), job(sft(steps=3, **steady))
    long.context(0).folder.finish.write_text("3")  # As after a crash, it has no checkpoint of that step.
    (early,), (whole,) = long.run(), short.run()
    assert (early.metrics["finished_at_step"], early.metrics["eval_loss"]) == (3, whole.metrics["eval_loss"])
    weights = [[each.sha256 for each in result.artifacts if "safetensors" in each.path] for result in (early, whole)]
    assert weights[0] == weights[1]
