"""`evaluate`, the model card, and the guard against a reward model that is no better than chance."""

import hashlib
import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from onecard.pipeline.data.splits import asked
from onecard.pipeline.errors import JobError
from onecard.pipeline.preparation import prepare
from onecard.pipeline.protocol import GaveWay
from onecard.pipeline.spec import parse_job
from onecard.pipeline.train.statistics import mean_interval
from tests.workbench import MERGE, conversations, dpo, grpo, pairs, ppo, prompts, reward, sft

LETTERS = {"function": "regex", "args": {"pattern": "[a-zA-Z]"}}
EVALUATE = {"kind": "evaluate", "replies": 64}
MANY = [{"prompt": f"Question {number}?", "completion": "ab"} for number in range(40)]


def replies(bench, stage):
    return list(map(json.loads, (bench.folder / stage / "report/replies.jsonl").read_text().splitlines()))


def test_a_gain_shows_and_so_does_a_judge_that_disagrees(job):
    one_token = {"max_new_tokens": 1, "missing_eos_penalty": 0, "beta": 0.05}
    training = grpo(reward=LETTERS, steps=12, batch_size=32, group_size=16, learning_rate=2e-2, **one_token)
    bench = job(training, EVALUATE, EVALUATE | {"reward": LETTERS | {"weight": -1}})
    _, plain, judged = (result.metrics for result in bench.run())
    rows = replies(bench, "2-evaluate")
    assert len(rows) == 64
    for when in ("before", "after"):
        assert plain[f"reward_{when}"] == sum(row[when].isascii() and row[when].isalpha() for row in rows) / 64
        assert plain[f"distinct_{when}"] == len({row[when] for row in rows}) / 64
    assert 0 < plain["reward_gain_low"] < plain["reward_gain"] < plain["reward_gain_high"]
    assert plain["win_rate_low"] < plain["win_rate"] == 0.5 + plain["reward_gain"] / 2
    assert (plain["reply_tokens_after"], plain["never_ended_after"], plain["kl"] > 0.1) == (1, 1, True)
    assert [note.level for note in bench.events(1, "note")] == ["warning", "info", "info"]
    assert (plain["prompts"], plain["seen_in_training"]) == (6, 1)
    assert bench.events(2, "note")[-2].message.endswith("It is worse.")

    assert judged["training_reward_gain"] == plain["reward_gain"] == -judged["reward_gain"]
    assert "may be exploiting its reward" in bench.events(2, "note")[-1].message


@pytest.mark.parametrize("finetune", ["lora", "full"])
def test_after_is_the_saved_policy_and_before_is_what_the_last_stage_received(job, finetune):
    greedy = {"temperature": 0.01, "max_new_tokens": 3, "replies": 1, "data": prompts()[:1]}
    bench = job(sft(), sft(finetune=finetune, seed=1, steps=6), EVALUATE | greedy)
    bench.run()
    (row,), chat = replies(bench, "3-evaluate"), prepare(bench.context(2).order, bench.job.stages[2]).chat
    ids = chat.tokenizer.apply_chat_template(
        [{"role": "user", "content": row["prompt"]}], add_generation_prompt=True, return_tensors="pt"
    )
    for when, folder in (
        ("before", "1-sft/adapter"),
        ("after", f"2-sft/{'model' if finetune == 'full' else 'adapter'}"),
    ):
        out = AutoModelForCausalLM.from_pretrained(bench.folder / folder).generate(
            **ids, do_sample=False, max_new_tokens=3
        )
        assert row[when] == chat.reply_text(out[0, ids["input_ids"].shape[1] :].numpy())
    assert row["score_after"] is None


def test_an_earlier_jobs_policy_is_compared_with_its_base(job):
    first = job(sft(), template="vicuna")
    first.run()
    stage = EVALUATE | {"data": prompts(), "max_new_tokens": 4}
    own = job(sft(), stage, template="vicuna")
    later = job(stage | {"policy": {"job": "earlier"}}, found=first.as_earlier(policy="1-sft/adapter"))
    assert later.run()[0].metrics | {"seen_in_training": 1} == own.run()[1].metrics


@pytest.mark.parametrize("trainer", [sft(data=MANY), ppo(data=MANY, reward=LETTERS)])
def test_its_prompts_are_held_out_of_training(job, trainer):
    bench = job(trainer, EVALUATE)
    trained, judged = (
        {each.source.messages[0] for each in prepare(bench.context(index).order, stage).train}
        for index, stage in enumerate(bench.job.stages)
    )
    assert (len(trained), len(judged), trained & judged) == (36, 4, set())
    assert job(trainer).report.data[0].held_out == 0


def test_no_earlier_stage_has_seen_its_prompts_and_they_keep_their_columns(job):
    rows = [row | {"chosen": "a", "rejected": "x", "gold": 7} for row in MANY]
    judged = EVALUATE | {"reward": {"function": "numeric", "args": {"column": "gold"}}}
    bench = job(sft(data=[*rows, {"text": "abc"}]), reward(data=rows, seed=1), dpo(data=rows, seed=2), judged)
    *trained, tried = (prepare(bench.context(i).order, stage).train for i, stage in enumerate(bench.job.stages))
    assert [example.source.columns["gold"] for example in tried] == [7] * 4
    assert {asked(example) for examples in trained for example in examples}.isdisjoint(map(asked, tried))
    given = job(sft(data=MANY[:30]), EVALUATE | {"data": MANY}).report.data[1]
    assert (given.used, given.skipped) == (10, {"an earlier stage trains on it": 30})


def test_a_rule_never_gets_more_replies_at_once_than_in_training(job, tmp_path):
    (tmp_path / "ours.py").write_text("def count(completions, **_):\n    return [len(completions)] * len(completions)")
    bench = job(
        ppo(reward={"function": "count"}, batch_size=2, eval_size=4, missing_eos_penalty=0),
        EVALUATE | {"replies": 4},
        found={"rules": tmp_path},
    )
    training, evaluation = (result.metrics for result in bench.run())
    assert training["eval_reward"] == evaluation["reward_after"] == 2


def test_with_too_few_prompts_none_is_spared_and_the_job_says_so(job):
    report = job(dpo(), EVALUATE).report
    assert (report.data[0].held_out, report.data[1].used) == (0, 24)
    assert "no prompt is held out" in report.notes[0]


def test_it_gives_way_after_a_step_and_ends_as_an_unbroken_one(job):
    stages = sft(steps=1), EVALUATE | {"replies": 70, "max_new_tokens": 2, "reward": LETTERS}
    broken, unbroken = job(*stages), job(*stages)
    broken.context(1).folder.give_way.touch()
    with pytest.raises(GaveWay):
        broken.run()
    assert broken.run()[1].metrics == unbroken.run()[1].metrics
    assert [event.step for event in broken.events(1, "step")] == [1, 2]
    assert replies(broken, "2-evaluate") == replies(unbroken, "2-evaluate")
    assert len(replies(broken, "2-evaluate")) == 70


def test_what_it_cannot_do_without(job):
    with pytest.raises(JobError, match="has no prompts"):
        parse_job({"model": "m", "stages": [EVALUATE]})
    with pytest.raises(JobError, match="no policy to evaluate"):
        job(EVALUATE | {"data": prompts()})
    with pytest.raises(JobError, match="has no prompts to sample"):
        job(sft(data=[{"text": "abc"}]), EVALUATE)
    with pytest.raises(JobError, match="has no prompts to sample"):
        job(dpo(data=[{"chosen": "abc", "rejected": "xyz"}]), EVALUATE)


@pytest.mark.parametrize("prompt_count", [1, 5, 25, 100])
def test_the_interval_covers_the_truth_when_replies_to_a_prompt_go_together(prompt_count):
    generator, groups, covered = torch.Generator().manual_seed(0), torch.arange(100) % prompt_count, 0
    for _ in range(400):
        by_prompt = torch.randn(prompt_count, generator=generator) * (prompt_count > 1)
        _, low, high = mean_interval(by_prompt[groups] + torch.randn(100, generator=generator), groups.tolist())
        covered += low < 0 < high
    assert covered / 400 == pytest.approx(0.95, abs=0.03)


def test_the_model_card(job):
    bench = job(sft(seed=7), MERGE, name="```\\n# loud")
    loss = bench.run()[0].metrics["loss"]
    card = (bench.folder / "2-merge/model/README.md").read_text()
    digest = hashlib.sha256("\n".join(map(json.dumps, conversations())).encode()).hexdigest()
    for fact in (f"| `loss` | {loss:.4g} |", "`drift`", '"seed": 7', digest, f'"torch": "{torch.__version__}"'):
        assert fact in card
    assert sum(line.startswith("```") for line in card.splitlines()) == 8


def test_a_reward_model_at_chance_stops_the_job_before_ppo(job):
    rng = random.Random(0)
    rows = [row | {"prompt": f"{number}?"} for number, row in enumerate(pairs(160))]
    shuffled = [
        row | {"chosen": row["rejected"], "rejected": row["chosen"]} if rng.random() < 0.5 else row for row in rows
    ]
    training = {"eval_size": 0.5, "steps": 8}
    bench = job(reward(data=shuffled, **training), ppo())
    with pytest.raises(JobError, match=r"of 80 held-out pairs right.*could be chance.*'guards: false'"):
        bench.run()
    assert not bench.events(1, "started")
    for stages in ([reward(data=shuffled, **training), ppo(guards=False)], [reward(data=rows, **training), ppo()]):
        assert "kl" in job(*stages).run()[1].metrics
