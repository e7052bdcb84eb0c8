import json

import pytest

from onecard.pipeline import preparation, tokenizing
from onecard.pipeline.data import token_cache
from tests.workbench import conversations, dpo, pairs, ppo, reward, sft

TOO_LONG = {"prompt": "tea " * 40, "completion": "ab"}
TURNS = {"messages": [{"role": role, "content": "ab"} for role in ("user", "assistant") * 2]}
STAGES = {
    "conversations": sft(data=[*conversations(), TOO_LONG, {"prompt": "x", "completion": "y" * 90}], max_length=60),
    "turns": sft(data=[TURNS] * 3),
    "texts": sft(data=[{"text": "abc " * 30}, {"text": "xy"}], max_length=40),
    "scored pairs": reward(eval_data=pairs(4, seed=3)),
    "spoken pairs": dpo(max_rows=9),
    "prompts": ppo(reward={"function": "json"}),
}


@pytest.fixture(autouse=True)
def every_file_is_cached(monkeypatch):
    monkeypatch.setattr(token_cache, "FEWEST_TOKENS", 1)


def prepared(bench, cached=True):
    made = preparation.prepare(bench.context(0).order, bench.job.stages[0], bench.folder / "tokens" if cached else None)
    rows = [
        (
            each.source,
            each.cut,
            [(row.ids.tolist(), row.ids.dtype, row.read.tolist(), row.read.dtype) for row in each.rows],
        )
        for each in made.train + made.held_out
    ]
    return rows, made.report, made.notes, made.plan


@pytest.mark.parametrize("stage", STAGES.values(), ids=list(STAGES))
def test_a_later_turn_gets_the_same_examples_without_tokenising(job, stage, monkeypatch):
    bench = job(stage)
    expected = prepared(bench, cached=False)
    assert prepared(bench) == expected
    tokenize = tokenizing.tokenize
    monkeypatch.setattr(tokenizing, "tokenize", lambda rows, **how: pytest.fail() if rows else tokenize(rows, **how))
    assert prepared(bench) == expected


@pytest.mark.parametrize("change", ["rows", "damage", "cut short"])
def test_tokens_are_made_again_if_they_cannot_be_trusted(job, change):
    bench = job(sft())
    prepared(bench)
    (file,) = (bench.folder / "tokens").iterdir()
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    if change == "rows":
        (bench.folder / "rows-0.jsonl").write_text("\n".join(map(json.dumps, conversations(seed=5))))
    else:
        file.write_bytes(content if change == "damage" else content[:100])
    assert prepared(bench) == prepared(bench, cached=False)


def test_tokens_stay_for_as_long_as_an_evaluation_may_need_them(job):
    bench = job(sft(), {"kind": "evaluate", "replies": 2, "max_new_tokens": 2})
    bench.run(1)
    assert list((bench.folder / "tokens").iterdir())
    bench.run()
    assert not (bench.folder / "tokens").exists()
