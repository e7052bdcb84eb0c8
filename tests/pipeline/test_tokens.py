"""Conversations become the right tokens, and the right ones are learnt."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from onecard.pipeline.data.chat import BUILT_IN_TEMPLATES, Chat
from onecard.pipeline.data.examples import tokenize
from onecard.pipeline.data.rows import Conversation, Message, Pair, Prompt
from onecard.pipeline.errors import JobError
from tests.tiny import BOS, EOS, TURN_END, save_tiny_model, tiny_tokenizer
from tests.workbench import MERGE, conversations, pairs, ppo, reward, sft

ASKED = (Message("user", "Tea?"),)
DIALOGUE = Conversation(
    (
        Message("system", "Be brief."),
        *ASKED,
        Message("assistant", "Yes"),
        Message("user", "Milk?"),
        Message("assistant", "No"),
    )
)


def with_template(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return Chat(tokenizer, "auto")


def learnt_text(chat, row, limit=1000):
    (example,) = tokenize([row], chat, limit).kept
    return [chat.tokenizer.decode(tokens.targets) for tokens in example.rows]


@pytest.mark.parametrize(
    ("template", "learnt"),
    [
        ("plain", " Yes</s> No</s>"),
        ("vicuna", " Yes</s> No</s>"),
        ("chatml", "Yes<|im_end|>No<|im_end|>"),
        ("none", "Yes</s>No</s>"),
    ],
)
def test_sft_learns_the_assistants_turns_and_their_end_tokens_only(template, learnt):
    assert learnt_text(Chat(tiny_tokenizer(), template), DIALOGUE) == [learnt]


def test_a_template_that_rewrites_earlier_turns_gives_each_turn_its_own_row():
    chat = with_template(
        "{% for m in messages %}{% if m.role == 'assistant' %}A:{{ '(hm)' if loop.last }}{{ m.content }}</s>"
        "{% else %}U:{{ m.content }}{% endif %}{% endfor %}{{ 'A:' if add_generation_prompt }}"
    )
    assert learnt_text(chat, DIALOGUE) == ["(hm)Yes</s>", "(hm)No</s>"]


@pytest.mark.parametrize("template", BUILT_IN_TEMPLATES)
@pytest.mark.parametrize("adds_bos", [True, False])
def test_there_is_one_bos_where_the_model_expects_one(template, adds_bos):
    ids = Chat(tiny_tokenizer(adds_bos=adds_bos), template).encode(DIALOGUE.messages)
    assert np.flatnonzero(ids == BOS).tolist() == [0] * adds_bos


def test_a_bos_in_the_models_own_template_or_in_a_raw_prompt_is_not_doubled():
    own = with_template("{{ bos_token }}" + BUILT_IN_TEMPLATES["chatml"]).encode(ASKED)
    raw = Chat(tiny_tokenizer(), "none").encode((Message("user", "<s>Tea?"),))
    assert (own == BOS).sum() == (raw == BOS).sum() == 1


def test_no_template_keeps_a_prompt_byte_for_byte():
    assert Chat(tiny_tokenizer(adds_bos=False), "none").render((Message("user", " {{ x }}\r\n\t"),)) == " {{ x }}\r\n\t"


@pytest.mark.parametrize("template", [*BUILT_IN_TEMPLATES, "spaced"])
def test_the_reward_model_sees_a_sampled_reply_as_it_saw_its_training_pairs(template):
    turn = "'[I] ' + m.content + ' [/I]' if loop.first else ' ' + m.content + ' </s>'"
    spaced = "{% for m in messages %}{{ " + turn + " }}{% endfor %}"
    chat = with_template(spaced) if template == "spaced" else Chat(tiny_tokenizer(), template)
    rows = [Conversation((*ASKED, Message("assistant", "Yes"))), Pair(ASKED, "Yes", "No"), Prompt(ASKED)]
    taught, pair, prompt = (example.rows[0] for example in tokenize(rows, chat, 1000).kept)
    for reply in (taught.targets, taught.targets[: -1 - (template == "spaced")]):
        assert chat.finish(prompt.ids, reply).tolist() == pair.ids.tolist()
        assert chat.reply_text(reply) == "Yes"


def test_a_reply_is_learnt_after_the_very_tokens_that_its_prompt_has_alone():
    chat, asked = Chat(tiny_tokenizer(merges=[("Ġ", "y")]), "none"), (Message("user", "Answer: "),)
    ids, start = chat.last_reply((*asked, Message("assistant", "yes")))
    assert len(chat.encode((*asked, Message("assistant", "yes")))) == len(ids) - 1
    assert ids[:start].tolist() == chat.encode(asked).tolist()
    assert chat.reply_text(ids[start:]) == "yes"


def test_every_export_carries_the_default_template_that_was_trained_with(job):
    bench = job(sft(), reward(), ppo(), MERGE)
    bench.run()
    messages = [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Yes"}]
    for folder in ("1-sft/adapter", "2-reward/adapter", "3-ppo/adapter", "4-merge/model"):
        tokenizer = AutoTokenizer.from_pretrained(bench.folder / folder)
        assert tokenizer.apply_chat_template(messages, tokenize=False) == "<s>User: Tea?\nAssistant: Yes</s>"
        assert tokenizer.apply_chat_template(messages)["input_ids"].count(BOS) == 1


def test_a_template_with_no_end_token_is_refused():
    with pytest.raises(JobError, match="no reply could stop"):
        with_template("{% for m in messages %}{{ m.content }}\n{% endfor %}")


def test_a_template_that_breaks_is_refused():
    with pytest.raises(JobError, match="the chat template says: division by zero"):
        with_template("{{ 1 / 0 }}")


def test_a_row_that_the_template_refuses_is_counted():
    chat = with_template(
        "{{ raise_exception('no system') if messages[0].role == 'system' }}" + BUILT_IN_TEMPLATES["none"]
    )
    assert tokenize([DIALOGUE], chat, 100).losses() == ["1 skipped (the chat template says: no system)"]


@pytest.mark.parametrize("tied", [False, True])
def test_the_policy_learns_to_stop_with_an_end_token_that_the_base_never_trained(job, tmp_path, tied):
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=tied)
    weights = load_file(base / "model.safetensors")
    # As with reserved tokens: several rows are all zero, so no hidden state could tell them apart.
    weights["model.embed_tokens.weight" if tied else "lm_head.weight"][[TURN_END - 1, TURN_END, *range(260, 264)]] = 0
    save_file(weights, base / "model.safetensors", metadata={"format": "pt"})
    rows = [{"prompt": "Tea?", "completion": "Yes"}]
    bench = job(sft(data=rows, steps=60, learning_rate=1e-2), MERGE, base=base, template="chatml")
    assert bench.run()[-1].metrics["drift"] < 1e-4

    merged = AutoModelForCausalLM.from_pretrained(bench.folder / "2-merge/model")
    ids, _ = Chat(tiny_tokenizer(), "chatml").last_reply((*ASKED, Message("assistant", "Yes")))
    assert merged(torch.tensor(ids[None, :-1])).logits[0, -1].softmax(-1)[TURN_END] > 0.9
    assert TURN_END in merged.generation_config.eos_token_id


@pytest.mark.parametrize("packed", [True, False])
def test_an_end_token_that_is_also_the_pad_token_is_attended_to_and_learnt(job, model, packed):
    turns = [{"role": message.role, "content": message.content} for message in DIALOGUE.messages]
    stage = job(sft(data=[{"messages": turns}, *conversations(2)])).stage(packed=packed)
    assert stage.prepared.chat.tokenizer.pad_token_id == EOS
    stock, expected = AutoModelForCausalLM.from_pretrained(model()), []
    for example in stage.prepared.train:
        (row,) = example.rows
        expected += stock(torch.tensor(row.ids[None])).logits[0].log_softmax(-1)[row.read, row.targets].tolist()
    assert sum(example.rows[0].targets.tolist().count(EOS) for example in stage.prepared.train) == 4
    assert stage.update(1).metrics["loss"] == pytest.approx(-np.mean(expected), abs=1e-5)


def test_truncation_leaves_no_useless_row_and_says_what_it_did(job):
    long = "z" * 60
    talks = [*conversations(3), {"prompt": long, "completion": "a"}, {"prompt": "Hi", "completion": long}]
    comparisons = [*pairs(3), {"prompt": "Hi", "chosen": long + "a", "rejected": long + "b"}]
    questions = [{"prompt": "Hi"}, {"prompt": long}]
    bench = job(
        sft(data=talks, max_length=56), reward(data=comparisons, max_length=56), ppo(data=questions, max_length=56)
    )
    assert bench.report.notes == [
        "Stage 1 (sft), data: 1 cut at max_length; 1 skipped (no reply starts within max_length).",
        "Stage 2 (reward), data: 1 skipped (the two sides are equal within max_length).",
        "Stage 3 (ppo), data: 1 skipped (the prompt leaves no room for max_new_tokens within max_length).",
    ]
    rows = [example.rows[0] for example in bench.stage(0).prepared.train]
    assert [0 < len(row.read) < len(row.ids) <= 56 for row in rows] == [True] * 4
