"""Rules and models as PPO's rewards, alone and added up."""

import pytest

from onecard.pipeline.errors import JobError
from tests.tiny import save_tiny_classifier
from tests.workbench import ppo, prompts, reward

MODULE = """
def from_the_row(completions, meta, trainer_state, **_):
    return [row["worth"] + trainer_state.global_step for row in meta]

def breaks_later(completions, trainer_state, **_):
    return [1 / (1 - trainer_state.global_step) for _ in completions]
"""


@pytest.fixture
def installed(tmp_path):
    (tmp_path / "rewards").mkdir()
    (tmp_path / "rewards/ours.py").write_text(MODULE)
    return {"rules": tmp_path / "rewards"}


def test_a_rule_teaches_the_policy(job):
    rule = {"function": "regex", "args": {"pattern": "[a-zA-Z]"}}
    bench = job(
        ppo(reward=rule, steps=20, batch_size=192, max_new_tokens=1, missing_eos_penalty=0, learning_rate=2e-2, beta=0)
    )
    bench.run()
    rewards = bench.series(0, "reward")
    assert min(rewards[-3:]) > rewards[0] + 0.3


def test_rewards_add_up_by_their_weights(job, tmp_path, installed):
    classifier = {"model": str(save_tiny_classifier(tmp_path / "judge")), "label": "POSITIVE"}
    rewards = [{"function": "from_the_row", "weight": 0.5}, classifier, {"stage": 1, "weight": -2}]
    data = [row | {"meta": {"worth": 4}} for row in prompts()]
    bench = job(reward(), ppo(data=data, reward=rewards, missing_eos_penalty=0), found=installed)
    metrics = bench.run()[1].metrics
    assert bench.series(1, "reward_1") == [4, 5]
    assert metrics["reward"] == pytest.approx(0.5 * 5 + metrics["reward_2"] - 2 * metrics["reward_3"], abs=1e-5)


def test_a_rule_is_tried_at_submission_and_named_when_it_fails_later(job, installed):
    with pytest.raises(JobError, match=r"Stage 1 \(ppo\).*'from_the_row' needs 'meta'"):
        job(ppo(reward={"function": "from_the_row"}), found=installed)
    bench = job(ppo(reward={"function": "breaks_later"}), found=installed)
    with pytest.raises(JobError, match=r"'breaks_later' failed.*ZeroDivisionError.*the prompt 'On "):
        bench.run()
