"""DPO and GRPO learn. `test_against_trl` holds their losses to TRL's."""

import math

import numpy as np
import pytest
import torch

from onecard.pipeline.errors import JobError
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.spec import parse_job
from onecard.pipeline.train.losses import group_advantages
from tests.workbench import disturb, dpo, grpo, reward, sft

LETTERS = {"function": "regex", "args": {"pattern": "[a-zA-Z]"}}


def test_dpo_starts_at_the_policy_that_it_received_and_learns_the_preference(job):
    bench = job(sft(), dpo(steps=8, eval_size=6))
    metrics = bench.run()[1].metrics
    assert bench.series(1, "loss")[0] == pytest.approx(math.log(2))
    assert metrics["eval_accuracy"] == 1
    assert metrics["eval_chosen_reward"] > metrics["eval_rejected_reward"]


def test_grpo_raises_the_reward(job):
    one_token = {"max_new_tokens": 1, "missing_eos_penalty": 0, "beta": 0.05}
    bench = job(grpo(reward=LETTERS, steps=12, batch_size=32, group_size=16, learning_rate=2e-2, **one_token))
    bench.run()
    rewards = bench.series(0, "reward")
    assert rewards[-1] > rewards[0] + 0.3
    assert bench.series(0, "kl")[0] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("slots", [3, 8])
def test_a_groups_prompt_is_prefilled_once_however_few_slots_there_are(job, monkeypatch, slots):
    bench, replies, prefilled, run = job(reward(), grpo()), [], [], Backbone.run

    def counting(backbone, role, ids, *rest):
        prefilled.append(ids.shape[1] * (ids.shape[1] > 1))
        return run(backbone, role, ids, *rest)

    bench.run(1)
    monkeypatch.setattr(Backbone, "run", counting)
    for packed in (False, True):
        stage = bench.stage(packed=packed, rollout_rows=slots, prefill_tokens=30)
        disturb(stage.policy)
        replies.append([episode.reply for episode in stage.roll_out(stage.prepared.train[:2] * 4, 1)])
    assert all(map(np.array_equal, *replies))
    assert 0 < sum(prefilled) <= sum(len(prompt.rows[0].ids) for prompt in stage.prepared.train[:2])


def test_an_epoch_of_grpo_sees_each_prompt_once(job):
    assert job(reward(), grpo(steps=None, epochs=1)).stage().prepared.planner.work.steps == 3


def test_groups_must_fill_the_batch():
    with pytest.raises(JobError, match="group_size, 3, does not divide"):
        parse_job({"model": "m", "stages": [grpo(data="d", reward=LETTERS, group_size=3)]})


def test_a_tied_group_has_no_advantage_at_all():
    assert not group_advantages(torch.tensor([0.3] * 8 + [0.7] * 8), 8).any()
