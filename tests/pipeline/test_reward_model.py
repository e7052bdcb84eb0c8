import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from onecard.pipeline.data.chat import Chat
from onecard.pipeline.data.examples import tokenize
from onecard.pipeline.data.rows import Message, Pair, Prompt
from onecard.pipeline.data.splits import hold_out
from onecard.pipeline.model.roles import Head
from onecard.pipeline.stages.episodes import Episode
from tests.tiny import EOS, save_tiny_classifier, tiny_tokenizer
from tests.workbench import pairs, ppo, reward, scores_of

CHAT = Chat(tiny_tokenizer(), "plain")


def stock_scores(base, folder, prompts, replies):
    """As a user would get them: merged, in one padded batch."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=tokenizer.pad_token_id)
    model = PeftModel.from_pretrained(model, folder).merge_and_unload()
    talks = [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    logits = model(**tokenizer.apply_chat_template(talks, padding=True, return_tensors="pt")).logits[:, 0]
    return logits.detach() + json.loads((folder / "score_offset.json").read_text())["offset"]


def episodes(chat, replies):
    asked = (Message("user", "Tea?"),)
    spoken = (chat.last_reply((*asked, Message("assistant", reply))) for reply in replies)
    return [Episode(Prompt(asked), ids[:start], ids[start:]) for ids, start in spoken]


def test_the_head_starts_at_the_right_size():
    assert Head.random(9_999, torch.Generator().manual_seed(0)).weight.std().item() == pytest.approx(0.01, rel=0.03)


def test_the_head_is_trained_and_saved_with_the_adapter(job, model):
    bench = job(reward())
    first = bench.stage().head.weight.detach()
    bench.run()
    saved = load_file(bench.folder / "1-reward/adapter/adapter_model.safetensors")["base_model.model.score.weight"]
    assert 0 < (saved - first).abs().max() < 0.02


@pytest.mark.parametrize("template", ["plain", "chatml"])
def test_ppo_gets_the_score_that_stock_libraries_read_at_the_last_real_token(job, model, template):
    bench, replies = job(reward(), ppo(), template=template), ["a", "abba xy", "xyx"]
    stage = bench.stage()
    expected = stock_scores(model(), bench.folder / "1-reward/adapter", ["Tea?"] * 3, replies)
    torch.testing.assert_close(scores_of(stage, episodes(stage.chat, replies)), expected, atol=1e-4, rtol=0)


def test_scores_are_centred_after_training(job, model):
    rows = pairs()
    bench = job(reward(data=rows, eval_data=pairs(4, seed=1), steps=6))
    bench.run()
    replies = [row[side] for side in ("chosen", "rejected") for row in rows]
    scores = stock_scores(model(), bench.folder / "1-reward/adapter", [row["prompt"] for row in rows] * 2, replies)
    assert scores.std() > 0.5
    assert scores.mean().item() == pytest.approx(0, abs=1e-4)


def test_the_exported_pad_token_is_never_the_end_token(job):
    bench = job(reward())
    bench.run()
    assert AutoTokenizer.from_pretrained(bench.folder / "1-reward/adapter").pad_token_id not in (None, EOS)


def test_a_tokenizer_whose_only_special_token_is_its_end_token_gets_another_pad():
    tokenizer = tiny_tokenizer(["</s>"], adds_bos=False)
    size, chat = len(tokenizer), Chat(tokenizer, "plain")
    chat.pad_apart_from_closing()
    assert tokenizer.pad_token_id != tokenizer.eos_token_id
    assert len(tokenizer) == size


def test_accuracy_comes_with_its_interval_and_the_length_baseline(job):
    held_out = pairs(40, seed=1)
    bench = job(reward(steps=12, eval_data=held_out))
    metrics = bench.run()[0].metrics
    longer = np.mean([(np.sign(len(row["chosen"]) - len(row["rejected"])) + 1) / 2 for row in held_out])
    assert 0.75 < metrics["eval_accuracy_low"] < metrics["eval_accuracy"] <= metrics["eval_accuracy_high"] + 1e-9
    assert metrics["eval_longer_wins"] == pytest.approx(longer)
    assert bench.events(0, "note")[-1].level == "info"


def test_a_reward_model_that_may_be_at_chance_says_so(job):
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in pairs(10, seed=2)]
    bench = job(reward(eval_data=pairs(10, seed=1) + swapped))
    bench.run()
    assert "could be chance" in bench.events(0, "note")[-1].message


@given(st.integers(1, 40), st.integers(2, 80), st.integers(0, 9))
def test_the_held_out_split_shares_no_row_and_where_it_can_no_prompt(prompt_count, count, seed):
    rng = np.random.default_rng(seed)
    rows = [
        Pair((Message("user", f"{n % prompt_count}?"),), *rng.permutation(list("abcdef"))[:2]) for n in range(count)
    ]
    train, held_out = (
        [pair.source for pair in part] for part in hold_out(tokenize(rows, CHAT, 99).kept, -(-len(rows) // 10), seed)
    )

    def contents(part):
        return {(pair.prompt, frozenset([pair.chosen, pair.rejected])) for pair in part}

    assert train
    assert len(train) + len(held_out) == count
    assert held_out or len(contents(rows)) == 1
    assert not contents(train) & contents(held_out)
    if min(prompt_count, count) >= 20:
        assert not {pair.prompt for pair in train} & {pair.prompt for pair in held_out}


def test_eval_rows_that_are_also_training_rows_do_not_count(job):
    bench = job(reward(eval_data=pairs()[:3] + pairs(5, seed=1)))
    assert bench.report.notes == ["Stage 1 (reward), eval_data: 3 skipped (also in the training data)."]
    assert bench.run()[0].metrics["eval_pairs"] == 5


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_classifier_on_another_tokenizer_gets_text(job, tmp_path, family):
    folder, replies = save_tiny_classifier(tmp_path / "judge", family), ["a", "abba xy", "xyx"]
    stage = job(ppo(reward={"model": str(folder), "label": "positive"})).stage()
    tokenizer, stock = AutoTokenizer.from_pretrained(folder), AutoModelForSequenceClassification.from_pretrained(folder)
    texts = [f"User: Tea?\nAssistant: {reply}" for reply in replies]
    expected = torch.cat([stock(**tokenizer(text, return_tensors="pt")).logits.diff()[0] for text in texts])
    torch.testing.assert_close(scores_of(stage, episodes(stage.chat, replies)), expected, atol=1e-5, rtol=0)
    assert stage.device.take_counts()["upload_bytes"] >= 4 * stock.num_parameters()


def test_a_classifier_that_cannot_read_it_all_keeps_the_reply(job, tmp_path):
    folder = save_tiny_classifier(tmp_path / "judge")
    stage = job(ppo(reward={"model": str(folder), "label": "POSITIVE"})).stage()
    scores = scores_of(stage, episodes(stage.chat, ["z" * 99 + "a", "z" * 99 + "b"]))
    assert scores[0] != scores[1]


def test_a_reward_adapter_on_another_base_visits_on_that_base(job, model):
    bench, replies = job(reward(model=str(model("gpt2"))), ppo(critic="adapter")), ["a", "abba xy"]
    stage = bench.stage()
    expected = stock_scores(model("gpt2"), bench.folder / "1-reward/adapter", ["Tea?"] * 2, replies)
    torch.testing.assert_close(scores_of(stage, episodes(stage.chat, replies)), expected, atol=1e-4, rtol=0)
    assert bench.run()[-1].metrics["upload_bytes"] > 0
