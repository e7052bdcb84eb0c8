"""Slots, refills and the rule for graphs. The comparison with stock generation is in test_architectures.py."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from onecard.pipeline.data.tokens import Tokens
from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.model.engine import Engine
from onecard.pipeline.model.padded_engine import PaddedEngine
from onecard.pipeline.model.roles import Head
from onecard.pipeline.model.sampling import Sampling
from onecard.pipeline.model.shifts import shifts
from tests.workbench import disturb, sft

# One token in six ends a reply, so their lengths are very uneven.
SAMPLING = Sampling(temperature=1.0, max_new_tokens=12, stop_tokens=list(range(0, 264, 6)))
PROMPTS = [np.random.default_rng(n % 7).integers(4, 260, 1 + 3 * (n % 7), np.int32) for n in range(20)]


class CpuGraph(TorchDispatchMode):
    """Does on the CPU what a CUDA graph does: repeats the recorded kernels, with no Python, on the same memory."""

    def __init__(self, step):
        super().__init__()
        self.kernels = []
        with self:
            step()

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        assert kernel is not torch.ops.aten._local_scalar_dense.default, "the step waits for a value on the host"
        out = kernel(*args, **(kwargs or {}))
        addresses = tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, (args, kwargs or {}))
        self.kernels.append((kernel, *addresses, out))
        return out

    def __call__(self):
        for kernel, args, kwargs, out in self.kernels:
            for recorded, fresh in zip(tree_leaves(out), tree_leaves(kernel(*args, **kwargs)), strict=True):
                if recorded.data_ptr() != fresh.data_ptr():
                    recorded.copy_(fresh)


def replies(stage, step=1, engine=None, count=20):
    engine = engine or Engine(stage.backbone, SAMPLING)
    return [each.ids.tolist() for each in engine.sample(stage.policy, PROMPTS[:count], SAMPLING.noise(0, step, count))]


def test_an_episode_does_not_depend_on_the_slots_or_on_its_neighbours(job):
    bench = job(sft())
    expected = replies(bench.stage(packed=True, rollout_rows=20))
    assert {1, 12} <= set(map(len, expected))
    for reply in expected:
        assert not set(reply[:-1]) & set(SAMPLING.stop_tokens)
        assert reply[-1] in SAMPLING.stop_tokens or len(reply) == 12
    assert replies(bench.stage(rollout_rows=1)) == expected
    assert replies(bench.stage(rollout_rows=6, prefill_tokens=20)) == expected
    assert replies(bench.stage(rollout_rows=20, cache_tokens=100)) == expected
    assert replies(bench.stage(rollout_rows=6), count=9) == expected[:9]
    assert replies(bench.stage(rollout_rows=6), step=2) != expected


@pytest.mark.parametrize("path", ["narrowing", "replayed", "padded"])
def test_a_reply_brings_the_logprobs_and_values_that_a_pass_would_give(job, path):
    stage = job(sft()).stage(rollout_rows=6, prefill_tokens=200, packed=path != "padded")
    backbone, policy, sampling = stage.backbone, disturb(stage.policy), replace(SAMPLING, temperature=0.7)
    head = Head.random(backbone.vocabulary.width, stage.generator)
    engine = {"narrowing": Engine, "replayed": partial(Engine, record=CpuGraph), "padded": PaddedEngine}[path]
    sampled = engine(backbone, sampling).sample(policy, PROMPTS, sampling.noise(0, 1, 20), head)
    for prompt, reply in zip(PROMPTS, sampled, strict=True):
        rows = [Tokens.predicting(np.concatenate([prompt, reply.ids]), len(prompt))]
        states = backbone.states(policy, rows)
        torch.testing.assert_close(reply.logprobs, backbone.logprobs(policy, rows, states, 0.7), atol=1e-4, rtol=0)
        torch.testing.assert_close(reply.values, head(states), atol=1e-4, rtol=0)


def test_a_cpu_decodes_no_row_that_has_finished(job):
    stage = job(sft()).stage(rollout_rows=20)
    decoded = sum(map(len, replies(stage)))
    assert stage.device.take_counts()["computed_tokens"] == decoded + sum(map(len, PROMPTS[:7]))


def test_a_finished_slot_is_refilled_at_once(job):
    stage, steps = job(sft()).stage(rollout_rows=4), []

    def counting(step):
        def counted():
            steps.append(step())

        counted()
        return counted

    lengths = list(map(len, replies(stage, engine=Engine(stage.backbone, SAMPLING, counting))))
    assert len(steps) <= sum(lengths) / 4 + max(lengths)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "opt"])
def test_replayed_steps_give_the_eager_replies_even_after_the_weights_move(job, model, family):
    stage = job(sft(), base=model(family)).stage(rollout_rows=6, cache_tokens=100)
    replaying = Engine(stage.backbone, SAMPLING, CpuGraph)
    before = replies(stage, engine=replaying)
    assert before == replies(stage)

    for weight in stage.backbone.model.parameters():
        old, weight.data = weight.data, weight.data.clone()
        old.fill_(torch.nan)  # What a stale graph would read.
    disturb(stage.policy)
    assert replies(stage, engine=replaying) == replies(stage) != before


def cache_of(rows, tokens):
    return Plan(packed=True, tokens_per_pass=1, cells_per_pass=1, logit_rows=1, rollout_rows=rows, cache_tokens=tokens)


@given(st.lists(st.integers(1, 90), min_size=1, max_size=60), st.integers(1, 40), st.integers(100, 2000))
def test_shifts_hold_each_episode_once_within_the_cache_and_keep_equal_prompts_together(lengths, rows, tokens):
    made = shifts([np.zeros(length, np.int32) for length in lengths], 10, cache_of(rows, tokens))
    assert sorted(episode for shift in made for episode in shift.episodes) == list(range(len(lengths)))
    own = [[lengths[episode] for episode in shift.episodes] for shift in made]
    assert sum(len(set(each)) for each in own) == len(set(lengths))
    for shift, each in zip(made, own, strict=True):
        assert 1 <= shift.slots <= rows
        assert each[0] == max(each)
        assert shift.slots * (each[0] + 10) <= tokens


def test_one_long_prompt_does_not_take_the_slots_of_the_short_ones():
    prompts = [np.full(900 if episode == 5 else 120, episode, np.int32) for episode in range(64)]
    made = shifts(prompts, 128, cache_of(64, 8 * 1028))
    assert [(shift.slots, len(shift.episodes)) for shift in made] == [(8, 8), (33, 56)]
