from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, GenerationConfig

from onecard.pipeline.memory.workload import workload_of
from onecard.pipeline.spec import Ppo
from onecard.pipeline.stages.episodes import Episode
from onecard.pipeline.train.optimiser import learning_rate
from tests.tiny import EOS, save_tiny_model
from tests.workbench import disturb, gradient, grpo, ppo, prompts, relative_gap, reward, scores_of, sft


def stock_logprobs(model, episode, temperature=1.0):
    logits = model(torch.tensor(episode.actions.ids[None])).logits[0, len(episode.prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[np.arange(len(episode.reply)), episode.reply]


def uneven_episodes(stage):
    prompt = stage.prepared.train[0]
    replies = [[70, 71, EOS], [EOS], [72, 73, 74, 75, 76, 77]]
    return [as_sampled(stage, Episode(prompt.source, prompt.rows[0].ids, np.int32(reply))) for reply in replies]


@torch.no_grad()
def as_sampled(stage, episode):
    states = stage.backbone.states(stage.policy, [episode.actions])
    return replace(
        episode, logprobs=stage.logprobs(stage.policy, [episode.actions], states), values=stage.value_head(states)
    )


def test_the_defaults():
    stage = Ppo(data="prompts.jsonl")
    assert (stage.gamma, stage.gae_lambda, stage.clip, stage.value_clip) == (1, 0.95, 0.2, 0.2)
    assert (stage.value_weight, stage.beta, stage.kl_target, stage.kl_horizon) == (0.1, 0.08, 6, 10_000)
    assert (stage.adaptive_kl, stage.early_stop_kl, stage.max_grad_norm) == (False, None, 1)


@pytest.mark.parametrize(
    ("settings", "steps"), [({}, 32), ({"data": prompts() * 100}, 75), ({"epochs": 4}, 3), ({"steps": 5}, 5)]
)
def test_a_few_prompts_still_get_enough_updates_to_learn(job, settings, steps):
    bench = job(reward(), ppo(steps=None, learning_rate=None) | settings)
    assert workload_of(bench.job, 1, bench.report.facts).steps == steps
    assert bench.job.stages[1].learning_rate == 3e-4


@pytest.mark.parametrize(("steps", "warm_up"), [(1, 1), (10, 5), (200, 16), (1000, 30)])
def test_the_rate_rises_over_16_updates_or_half_of_a_short_run(steps, warm_up):
    rates = [learning_rate(Ppo(data="prompts.jsonl"), step, steps) for step in range(1, steps + 1)]
    assert np.argmax(rates) + 1 == warm_up


def test_adam_gets_clipped_gradients_and_an_epsilon_of_1e_5(job):
    stage = job(reward(), ppo(max_grad_norm=0.01, learning_rate=1.0)).stage()
    raw = gradient(stage, lambda: stage.update(1))
    before = torch.cat([weight.detach().flatten() for weight in stage.optimiser.weights])
    stage.update(1)
    after, clipped = torch.cat([weight.flatten() for weight in stage.optimiser.weights]), raw * 0.01 / raw.norm()
    assert raw.norm() > 0.1
    assert relative_gap(before - after, clipped / (clipped.abs() + 1e-5)) < 1e-3


@pytest.mark.parametrize("packed", [True, False])
def test_sampling_is_plain_softmax_at_the_temperature_whatever_the_model_asks_for(job, tmp_path, packed):
    base = save_tiny_model(tmp_path / "base")
    GenerationConfig(do_sample=True, top_k=2, top_p=0.1, repetition_penalty=9.0, temperature=9.0).save_pretrained(base)
    stage = job(reward(), ppo(temperature=0.4, max_new_tokens=1), base=base).stage(packed=packed, rollout_rows=500)
    prompt, count = stage.prepared.train[0].rows[0].ids, 1000
    evenly_spread = ((torch.arange(count) + 0.5) / count)[:, None]
    tokens = [each.ids[0] for each in stage.rollouts.engine.sample(stage.policy, [prompt] * count, evenly_spread)]
    expected = (AutoModelForCausalLM.from_pretrained(base)(torch.tensor(prompt[None])).logits[0, -1] / 0.4).softmax(-1)
    assert np.bincount(tokens, minlength=264) / count == pytest.approx(expected.detach().numpy(), abs=1.1 / count)


def test_the_temperature_divides_every_logprob_in_fp32(job, model):
    stage = job(reward(), ppo(temperature=0.5), precision="bf16").stage()
    rows = [episode.actions for episode in uneven_episodes(stage)]
    states = stage.backbone.states(stage.policy, rows)
    logits = stage.backbone.model.lm_head(states).float()
    expected = (logits / 0.5).log_softmax(-1)[np.arange(10), np.concatenate([row.targets for row in rows])]
    torch.testing.assert_close(stage.logprobs(stage.policy, rows, states), expected)


@pytest.mark.parametrize("critic", ["head", "adapter"])
def test_kl_starts_at_0_and_every_first_minibatch_has_a_ratio_of_1(job, model, critic):
    # GPT-2's config asks for dropout of 0.1 throughout.
    bench = job(sft(), reward(), ppo(steps=3, critic=critic, temperature=0.7), base=model("gpt2"))
    bench.run()
    kl = bench.series(2, "kl")
    assert kl[0] == pytest.approx(0, abs=1e-5)
    assert abs(kl[2]) > 1e-3
    assert max(bench.series(2, "step_kl")) < 1e-9


def test_the_reference_is_the_policy_as_received_and_stays_so(job, model):
    bench = job(sft(steps=6), reward(), ppo())
    stage = bench.stage()
    stage.update(1)
    episode, bare = uneven_episodes(stage)[0], AutoModelForCausalLM.from_pretrained(model())
    states = stage.backbone.states(stage.reference, [episode.actions])
    reference = stage.logprobs(stage.reference, [episode.actions], states)
    assert not torch.allclose(reference, stock_logprobs(bare, episode), atol=0.01)
    tuned = PeftModel.from_pretrained(bare, bench.folder / "1-sft/adapter")
    torch.testing.assert_close(reference, stock_logprobs(tuned, episode), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("settings", "penalty"), [({}, 1), ({"missing_eos_penalty": 0}, 0)])
def test_the_end_token_is_an_action_and_a_reply_without_one_is_penalised(job, settings, penalty):
    stage = job(reward(), ppo(**settings)).stage()
    episodes = uneven_episodes(stage)
    assert episodes[0].actions.targets.tolist() == [70, 71, EOS]
    assert (scores_of(stage, episodes) - stage.score(episodes, 1)[0]).tolist() == pytest.approx([0, 0, penalty])


def test_a_whole_update_against_one_worked_out_with_stock_models(job, model, tmp_path):
    stage = job(reward(), ppo(temperature=0.8)).stage(tokens_per_pass=30)
    disturb(stage.policy)
    disturb(stage.value_head)
    stage.export(tmp_path)
    episodes, scores = uneven_episodes(stage), torch.tensor([1.0, -2.0, 0.5])
    reference = AutoModelForCausalLM.from_pretrained(model())
    policy = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model()), tmp_path, is_trainable=True)

    logprobs, values, rewards = [], [], []
    for episode, score in zip(episodes, scores, strict=True):
        logprobs.append(stock_logprobs(policy, episode, 0.8))
        hidden = policy.base_model.model.model(torch.tensor(episode.actions.ids[None])).last_hidden_state
        values.append(hidden[0, len(episode.prompt) - 1 : -1] @ stage.value_head.weight[0] + stage.value_head.offset)
        rewards.append((-0.05 * (logprobs[-1] - stock_logprobs(reference, episode, 0.8))).tolist())
        rewards[-1][-1] += score.item()
    logprob, value, advantages = torch.cat(logprobs), torch.cat(values), []
    lag = np.mean([sum(gains[t:]) for gains in rewards for t in range(len(gains))]) - value.mean().item()
    for gains, guesses in zip(rewards, values, strict=True):
        levelled = [*(guesses + lag).tolist(), 0]
        errors = [gain + levelled[t + 1] - levelled[t] for t, gain in enumerate(gains)]
        advantages += [sum(0.95**k * error for k, error in enumerate(errors[t:])) for t in range(len(errors))]
    advantage = torch.tensor(advantages)
    whitened = (advantage - advantage.mean()) / advantage.std(correction=0)
    loss = -(logprob * whitened).mean() + 0.1 * 0.5 * (value - (advantage + value.detach())).square().mean()
    stock = dict(policy.named_parameters())
    names = [f"base_model.model.{name}.lora_{side}.default.weight" for name in stage.policy.updates for side in "AB"]
    expected = torch.autograd.grad(loss, [*map(stock.get, names), *stage.value_head.tensors()])

    experience = stage.estimate_advantages(episodes, scores, beta=0.05)
    torch.testing.assert_close(experience.of([0, 1, 2], "cpu")[2], whitened, atol=1e-4, rtol=0)
    ours = gradient(stage, lambda: (stage.accumulate(experience, [0, 1, 2]), stage.optimiser.step()))
    assert relative_gap(ours, torch.cat([part.flatten() for part in expected])) < 1e-4


@pytest.mark.parametrize("critic", ["head", "adapter"])
def test_the_rollouts_own_numbers_give_the_gradient_that_a_second_pass_gives(job, critic):
    stage, gradients = job(reward(), ppo(critic=critic, temperature=0.8)).stage(), []
    disturb(stage.policy)
    disturb(stage.value_head)
    for stage.steps_twice in (False, True):
        gradients.append(gradient(stage, lambda: stage.update(1)))
    assert relative_gap(*gradients) < 1e-4


def test_long_prompts_go_through_the_policy_once(job):
    data = [{"prompt": f"{number} " + "tea " * 30} for number in range(8)]
    bench, gradients, passes = job(reward(), ppo(data=data, max_new_tokens=2), template="none"), [], []
    for stage in (bench.stage(), bench.stage(keeps_prompts=False)):
        disturb(stage.policy)
        disturb(stage.value_head)
        gradients.append(gradient(stage, lambda stage=stage: stage.update(1)))
        passes.append(stage.device.take_counts()["computed_tokens"] / (8 * 125))
    assert relative_gap(*gradients) < 1e-4
    assert passes[1] - passes[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("method", [ppo, grpo])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize(("finetune", "keeps"), [("lora", False), ("lora", True), ("full", False)])
def test_a_policy_that_no_score_has_told_anything_stays_as_it_is(job, method, precision, finetune, keeps):
    bench = job(method(reward={"function": "json"}, batch_size=16, finetune=finetune), precision=precision)
    stage = bench.stage(keeps_prompts=keeps, tokens_per_pass=70, cells_per_pass=140)
    before = [tensor.detach().clone() for tensor in stage.policy.tensors()]
    stage.score = lambda episodes, step: (torch.ones(len(episodes)), {})
    roll_out = stage.roll_out
    stage.roll_out = lambda *given: [replace(each, logprobs=each.logprobs + 0.01) for each in roll_out(*given)]
    assert [stage.update(step).metrics["kl"] for step in (1, 2)] == pytest.approx([0, 0], abs=0.01)
    assert all(map(torch.equal, before, stage.policy.tensors()))
    stage.score = lambda episodes, step: (torch.arange(len(episodes)).float(), {})
    stage.update(3)
    assert stage.policy_has_moved()


def test_a_score_that_every_reply_gets_does_not_favour_short_ones(job):
    stage = job(reward(), ppo()).stage()
    episodes, scores = uneven_episodes(stage), torch.tensor([1.0, -2.0, 0.5])
    plain, raised = (stage.estimate_advantages(episodes, scores + bonus, 0.05).of([0, 1, 2], "cpu") for bonus in (0, 9))
    torch.testing.assert_close(raised[2], plain[2])


@pytest.mark.parametrize(("scale_scores", "size", "seen"), [(True, 5, 0.5), (True, 0.2, 0.2), (False, 5, 5)])
def test_far_apart_scores_are_scaled_by_the_first_rollouts_spread(job, scale_scores, size, seen):
    stage, given = job(reward(), ppo(scale_scores=scale_scores)).stage(), []
    estimate = stage.estimate_advantages
    stage.estimate_advantages = lambda episodes, scores, beta: given.append(scores) or estimate(episodes, scores, beta)
    for step in (1, 2):
        stage.score = lambda *_, step=step: (step * size * torch.tensor([1.0, -1.0] * 4), {})
        stage.update(step)
    assert [scores.max().item() for scores in given] == pytest.approx([seen, 2 * seen])


def test_a_critic_adapter_starts_from_the_reward_model_and_leaves_it_alone(job):
    stage = job(reward(), ppo(critic="adapter")).stage()
    episodes = uneven_episodes(stage)
    started = [*stage.critic.tensors(), *stage.value_head.tensors()]
    rewarding = [*stage.rewards.scorers[0].role.tensors(), *stage.rewards.scorers[0].head.tensors()]
    assert all(map(torch.equal, started, rewarding))
    scores = scores_of(stage, episodes)
    stage.update(1)
    assert not any(map(torch.equal, started, rewarding))
    assert torch.equal(scores_of(stage, episodes), scores)


def test_a_critic_that_starts_from_the_reward_model_is_scaled_as_the_scores_are(job):
    stage, advantages = job(reward(), ppo(critic="adapter")).stage(), []
    episodes, scores = uneven_episodes(stage), torch.tensor([1.0, -2.0, 0.5])
    for spread in (1.0, 8.0):
        stage.controls["spread"] = spread
        advantages.append(stage.estimate_advantages(episodes, scores / spread, 0.0).of([0, 1, 2], "cpu")[2])
    torch.testing.assert_close(*advantages, atol=1e-4, rtol=0)


def test_adaptive_kl_lowers_beta_while_the_kl_is_under_its_target(job):
    bench = job(reward(), ppo(steps=3, beta=0.05, adaptive_kl=True, kl_horizon=16))
    bench.run()
    assert bench.series(1, "beta") == pytest.approx([0.05, 0.045, 0.0405])


@pytest.mark.parametrize(("settings", "applied"), [({}, 6), ({"early_stop_kl": 1e-7}, 1)])
def test_early_stopping_skips_the_rest_of_an_update(job, settings, applied):
    stage = job(reward(), ppo(ppo_epochs=3, minibatch_size=5, **settings)).stage()
    stage.update(1)
    assert stage.optimiser.applied == applied


@pytest.mark.parametrize("critic", ["head", "adapter"])
def test_the_reward_rises(job, critic):
    settings = {"steps": 10, "batch_size": 24, "max_new_tokens": 10, "beta": 0.05}
    bench = job(sft(steps=40, learning_rate=1e-2), reward(steps=12, eval_size=0), ppo(critic=critic, **settings))
    bench.run()
    rewards = bench.series(2, "reward")
    assert np.mean(rewards[-3:]) > np.mean(rewards[:2]) + 2
    assert len(bench.events(2, "step")[-1].samples) == 4
