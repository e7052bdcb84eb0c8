"""The guard against a collapse: on made-up rollouts, where it must and must not fire, and then on real runs."""

import random
import shutil
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from onecard.pipeline.errors import JobError
from onecard.pipeline.spec import Grpo, Ppo
from onecard.pipeline.stages.kinds import run
from onecard.pipeline.stages.ppo import PpoStage
from onecard.pipeline.stages.reinforcing import ReinforcingStage
from onecard.pipeline.stages.rewards import Rewards
from onecard.pipeline.stopping import Stopped
from onecard.pipeline.train.collapse import Fingerprint, loops
from onecard.pipeline.train.guard import Guard
from tests.tiny import EOS, tiny_tokenizer
from tests.workbench import MERGE, grpo, ppo

PPO, GRPO = Ppo(data="d"), Grpo(data="d")
SIZES = [PPO, GRPO, Ppo(data="d", batch_size=2), Grpo(data="d", batch_size=8)]
TURN = 40


def prose(rng, *_):
    return [rng.randrange(999) for _ in range(rng.randint(12, 30))]


def loop(rng, *_):
    return prose(rng)[:6] + [rng.randrange(999), 7, 8] * 7


def nothing(*_):
    return []


def stock_phrase(*_):
    return [1, 2, 3]


def mix(share, some, others=prose):
    return lambda rng, *given: (some if rng.random() < share else others)(rng, *given)


def turning(before, after):
    return lambda rng, prompt, step: (before if step < TURN else after)(rng, prompt, step)


def watch(stage, policy, *, prompts=1000, kl=lambda rng, step: 1.0, steps=130):
    """Its one weight is the number of the updates so far."""
    rng, weight, drawn = random.Random(0), torch.zeros(1), count()
    guard, group = Guard(stage, [weight]), stage.batch_size // stage.prompts_per_step
    for step in range(1, steps + 1):
        guard.before_step(step, {})
        asked = [prompt for _ in range(stage.prompts_per_step) for prompt in [next(drawn) % prompts] * group]
        said = [policy(rng, prompt, step) for prompt in asked]
        texts = [" ".join(map(str, tokens)) for tokens in said]
        replies = [
            Fingerprint.of(np.int32([p]), np.int32([*s, 1]), t) for p, s, t in zip(asked, said, texts, strict=True)
        ]
        weight += 1
        guard.observe(step, replies, kl(rng, step))
        if guard.fired:
            break
    return guard, weight


@pytest.mark.parametrize("stage", SIZES)
@pytest.mark.parametrize(
    ("policy", "kl", "words"),
    [
        (turning(prose, mix(0.9, nothing)), 1, "are empty, against 0% at first"),
        (turning(prose, stock_phrase), 1, "100% of its replies are the same, whatever the prompt"),
        (turning(mix(0.2, loop), loop), 1, "loop on themselves"),
        (prose, -2, "its KL is -2, further below zero"),
    ],
)
def test_a_collapse_is_named_and_the_weights_go_back_to_before_it(stage, policy, kl, words):
    guard, weight = watch(stage, policy, kl=lambda _, step: 0.0 if step < TURN else kl, steps=150)
    assert guard.fired and words in guard.verdict()
    guard.go_back()
    # Step TURN sampled from the weights of the step before it.
    assert weight.item() == guard.watch.good_step < TURN - 1
    assert guard.watch.good_step >= TURN - 17


HEALTHY = {
    "one move suits every board": (turning(lambda rng, *_: [rng.randrange(7)], lambda *_: [3]), {}),
    "short right answers": (turning(prose, lambda rng, prompt, _: [prompt % 4]), {}),
    "nine answers in ten are 'no'": (turning(prose, mix(0.85, stock_phrase, lambda *_: [4])), {}),
    "three prompts, each with a favourite": (turning(prose, mix(0.25, lambda _, p, __: [p] * 5)), {"prompts": 3}),
    "three prompts, each with one answer": (turning(prose, lambda _, prompt, __: [prompt, 5]), {"prompts": 3}),
    "one prompt with one answer": (turning(prose, stock_phrase), {"prompts": 1}),
    "a base that loops": (turning(mix(0.8, loop), loop), {}),
    "a base that often says nothing": (mix(0.45, nothing), {}),
    "a few bad steps": (lambda rng, _, step: [] if step % 20 > 16 else prose(rng), {}),
}


@pytest.mark.parametrize("stage", SIZES)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_goes_on(stage, name):
    policy, options = HEALTHY[name]
    assert not watch(stage, policy, steps=56 if stage.batch_size == 64 else 140, **options)[0].fired


@pytest.mark.parametrize("true_kl", [0.01, 0.3, 3])
def test_a_kl_that_is_negative_by_chance_never_adds_up_to_a_collapse(true_kl):
    def sampled(rng, _):  # Between two Gaussians, a log-ratio's variance is twice its mean.
        return rng.gauss(true_kl, (2 * true_kl / 2) ** 0.5)

    assert not watch(SIZES[2], lambda rng, *_: [rng.randrange(99)], kl=sampled, steps=3000)[0].fired


def test_repeating_oneself_once_or_keeping_a_form_is_no_loop():
    rng = random.Random(0)
    said = prose(rng)
    records = [token for _ in range(20) for token in (1, 2, 3, 4, 5, rng.randrange(999), 6)]
    assert [loops(tokens) for tokens in (said * 2, records, [5] * 8, said * 3, said + [5] * 30)] == [0, 0, 0, 1, 1]


@pytest.fixture
def silence_pays(monkeypatch):
    """In place of a rule's process, which each resume would start again."""

    tokenizer = tiny_tokenizer()

    def each(rewards, episodes, state):
        texts = (tokenizer.decode(episode.reply.tolist(), skip_special_tokens=True) for episode in episodes)
        return torch.tensor([[float(not text.strip()) for text in texts]])

    monkeypatch.setattr(Rewards, "attach", lambda *_: None)
    monkeypatch.setattr(Rewards, "each", each)
    monkeypatch.setattr("onecard.pipeline.preparation.try_rules", lambda *_: None)
    return {"reward": {"function": "length"}, "batch_size": 32, "schedule": "constant", "warmup": 0, "beta": 0.0}


def same_weights(*folders):
    first, second = (load_file(folder / "adapter/adapter_model.safetensors") for folder in folders)
    return all(torch.equal(first[name], second[name]) for name in first)


def test_a_real_collapse_stops_the_run_at_its_last_good_step_and_resuming_ends_the_stage_there(job, silence_pays):
    stage = ppo(**silence_pays, steps=25, max_new_tokens=1, temperature=0.4, missing_eos_penalty=0, learning_rate=1e-3)
    bench, paused = job(stage, MERGE), job(stage)
    with pytest.raises(JobError, match=r"collapsed: \d+% of its replies are empty.*raise beta.*is kept") as stop:
        bench.run()
    empty, shelf = bench.series(0, "empty"), bench.context(0).folder.kept
    folder, kept = next(iter(shelf.read().items()))
    assert f"Step {kept.step} is the last good one" in str(stop.value)
    assert empty[kept.step] < 0.25 and min(empty[-5:]) >= 0.5
    assert [event.step for event in bench.events(0, "checkpoint")] == [len(empty)]
    good = shutil.copytree(folder, bench.folder / "good")

    # Paused in the midst of the collapse, it still knows how the run began and which weights were good.
    context = paused.context(0)
    context.stop.is_set = lambda: len(paused.events(0, "step")) == len(empty) - 2
    with pytest.raises(Stopped):
        run(context)
    with pytest.raises(JobError) as again:
        paused.run()
    assert str(again.value) == str(stop.value)
    assert same_weights(good, next(iter(context.folder.kept.read())))

    trained, merged = bench.run()
    assert (trained.metrics["finished_at_step"], len(bench.series(0, "empty"))) == (kept.step, len(empty))
    assert "ends at its last good step" in bench.events(0, "note")[0].message
    assert same_weights(good, bench.folder / "1-ppo") and merged.artifacts
    shorter = job(stage | {"steps": kept.step})
    shorter.run()
    assert same_weights(good, shorter.folder / "1-ppo")


def test_without_guards_it_goes_on_and_a_collapse_at_the_very_end_is_a_warning(job, silence_pays, monkeypatch):
    def roll_out(stage, examples, step, sample=PpoStage.roll_out):
        episodes = sample(stage, examples, step)
        return [replace(each, reply=np.int32([EOS])) for each in episodes] if step > 1 else episodes

    monkeypatch.setattr(PpoStage, "roll_out", roll_out)
    small = silence_pays | {"max_new_tokens": 1, "learning_rate": 1e-4}
    unguarded, short, hopeless = (job(ppo(**small, steps=n, guards=on)) for n, on in ((7, False), (3, True), (7, True)))
    assert unguarded.run()[0].metrics["empty"] == short.run()[0].metrics["empty"] == 1
    assert unguarded.events(0, "note") == []
    assert "may have been collapsing" in short.events(0, "note")[0].message
    for _ in range(2):
        with pytest.raises(JobError, match="No step is good enough to keep"):
            hopeless.run()
    assert len(hopeless.events(0, "step")) == 6


@pytest.mark.parametrize("method", [ppo, partial(grpo, group_size=2)], ids=["ppo", "grpo"])
def test_replies_that_are_not_the_policys_own_drive_the_kl_negative_and_stop_it(job, silence_pays, monkeypatch, method):
    monkeypatch.setattr(ReinforcingStage, "roll_out", lambda stage, *given: stage.rollouts(stage.reference, *given))
    bench = job(method(**silence_pays, steps=30, max_new_tokens=3, learning_rate=2e-2))
    torch.manual_seed(0)
    monkeypatch.setattr(Rewards, "each", lambda _, episodes, __: torch.randn(1, len(episodes)))
    with pytest.raises(JobError, match=r"its KL is -.*not those of the policy"):
        bench.run()
