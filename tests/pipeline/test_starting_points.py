"""A job can start from a quantised checkpoint, someone else's adapter, an earlier job, or a delta."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, BitsAndBytesConfig

from onecard.pipeline.data.rows import Message, Prompt
from onecard.pipeline.errors import JobError
from onecard.pipeline.inputs import Pinned
from onecard.pipeline.stages.episodes import Episode
from tests.tiny import save_tiny_model, tiny_config, tiny_tokenizer
from tests.workbench import MERGE, SOME_IDS, logprobs_of, ppo, reward, scores_of, sft, stock_logprobs

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
EARLIER = {"job": "earlier"}


def save_quantized(base, folder, **settings):
    config = BitsAndBytesConfig(**settings)
    AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu").save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "settings", "kind"),
    [("llama", NF4, "nf4"), ("gpt2", NF4, "nf4"), ("llama", {"load_in_8bit": True}, "int8")],
)
def test_a_quantised_checkpoint_trains_as_its_original_would(job, model, tmp_path, family, settings, kind):
    stages = sft(), reward(), ppo(), MERGE
    bench = job(*stages, base=save_quantized(model(family), tmp_path / "small", **settings))
    results, original = bench.run(), job(*stages, base=model(family), quantization=kind).run(2)
    assert bench.job.quantization == kind
    assert [each.metrics["loss"] for each in results[:2]] == pytest.approx([each.metrics["loss"] for each in original])
    assert results[-1].metrics["drift"] < 1e-4
    assert "quantization_config" not in json.loads((bench.folder / "4-merge/model/config.json").read_text())


def test_what_a_checkpoint_spared_stays_as_it_is(job, model, tmp_path):
    spared = {"llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp"], "bnb_4bit_quant_storage": "bfloat16"}
    bench = job(reward(), base=save_quantized(model(), tmp_path / "small", **NF4, **spared), precision="fp16")
    projections = bench.stage().backbone.projections.values()
    plain = [each.frozen.weight.numel() for each in projections if each.frozen.weight.is_floating_point()]
    assert plain == [64 * 128] * 3
    assert bench.report.facts.shape(bench.job.model).spared_parameters == sum(plain)
    assert bench.run()[0].metrics["reload_gap"] < 0.05


def test_what_cannot_be_done_with_a_quantised_checkpoint(job, model, tmp_path):
    small = save_quantized(model(), tmp_path / "small", **NF4)
    with pytest.raises(JobError, match="is stored as nf4"):
        job(sft(), base=small, quantization="none")
    with pytest.raises(JobError, match="its weights cannot be trained"):
        job(sft(finetune="full"), base=small)
    tiny_config("llama", quantization_config={"quant_method": "gptq", "bits": 4}).save_pretrained(small)
    with pytest.raises(JobError, match="quantised by gptq"):
        job(sft(), base=small)


def save_peft_adapter(base, folder, *, tokens=(), as_bin=False, **settings):
    stock = AutoModelForCausalLM.from_pretrained(base)
    if tokens:
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(list(tokens))
        tokenizer.save_pretrained(folder)
        stock.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = LoraConfig(**{"r": 4, "task_type": "CAUSAL_LM", "init_lora_weights": False} | settings)
    adapted = get_peft_model(stock, config).eval()
    adapted.save_pretrained(folder, safe_serialization=not as_bin)
    return adapted, {"models": {"base": str(base)}, "bases": {str(folder): "base"}}


@pytest.mark.parametrize(
    "settings",
    [
        {"as_bin": True, "lora_dropout": 0.1},
        {"use_rslora": True, "r": 3, "target_modules": r".*mlp\.up_proj"},
        {"layers_to_transform": [1], "target_modules": ["k_proj"]},
        {"tokens": ["<0>", "<1>", "<2>", "<3>", "<4>"]},
    ],
)
def test_someone_elses_adapter_is_continued_or_merged(job, model, tmp_path, settings):
    adapted, found = save_peft_adapter(model(), tmp_path / "theirs", **settings)
    ids = [*SOME_IDS, adapted.config.vocab_size - 1, 5]
    bench = job(MERGE, sft(), base=tmp_path / "theirs", found=found)
    stage, merged = bench.stage(), AutoModelForCausalLM.from_pretrained(bench.folder / "1-merge/model")
    for logprobs in (logprobs_of(stage, stage.role, ids), stock_logprobs(merged, ids)):
        torch.testing.assert_close(logprobs, stock_logprobs(adapted, ids))
    assert bench.run()[1].metrics["reload_gap"] < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"modules_to_save": ["lm_head"]}, "sets modules_to_save"),
        ({"rank_pattern": {"q_proj": 2}}, "sets rank_pattern"),
        ({"target_modules": ["q_proj", "lm_head"]}, "holds lm_head"),
    ],
)
def test_an_adapter_that_would_be_computed_wrongly_is_refused(job, model, tmp_path, settings, message):
    _, found = save_peft_adapter(model(), tmp_path / "theirs", **settings)
    with pytest.raises(JobError, match=f"{message}.*merge_and_unload"):
        job(sft(), base=tmp_path / "theirs", found=found)


def test_embeddings_that_an_adapter_trained_whole_are_not_dropped(job, model, tmp_path):
    adapted, found = save_peft_adapter(model(), tmp_path / "theirs")
    adapted.get_input_embeddings().weight.data[50] += 0.01
    adapted.save_pretrained(tmp_path / "theirs", save_embedding_layers=True)
    with pytest.raises(JobError, match="trained whole"):
        job(sft(), base=tmp_path / "theirs", found=found).run()
    adapted.resize_token_embeddings(320)
    adapted.save_pretrained(tmp_path / "theirs", save_embedding_layers=True)
    with pytest.raises(JobError, match="embeddings for 320 tokens"):
        job(MERGE, base=tmp_path / "theirs", found=found)


def test_a_reward_adapter_made_by_peft_gives_its_own_scores(job, model, tmp_path):
    stock = AutoModelForSequenceClassification.from_pretrained(model(), num_labels=1)
    adapted = get_peft_model(stock, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    adapted.save_pretrained(folder := str(tmp_path / "theirs"))
    found = {"bases": {folder: str(model())}}
    stage, asked = job(ppo(reward={"model": folder}), found=found).stage(), Prompt((Message("user", "Tea?"),))
    ids, start = stage.chat.last_reply((*asked.messages, Message("assistant", "abba")))
    expected = adapted(torch.tensor([tiny_tokenizer().encode("User: Tea?\nAssistant: abba")])).logits[0]
    torch.testing.assert_close(scores_of(stage, [Episode(asked, ids[:start], ids[start:])]), expected)
    with pytest.raises(JobError, match="Leave 'label' out"):
        job(ppo(reward={"model": folder, "label": "good"}), found=found)


def test_a_reward_model_can_start_from_a_policys_adapter(job, model):
    first = job(sft(steps=1), template="chatml")
    first.run()
    folder = str(first.folder / "1-sft/adapter")
    assert job(reward(model=folder), found={"bases": {folder: str(model())}}).run()[0].metrics["reload_gap"] < 1e-4


def test_a_checkpoint_that_spared_nothing_can_still_get_a_head(job, model, tmp_path):
    small = save_quantized(model(), tmp_path / "small", **NF4, llm_int8_skip_modules=[])
    assert job(reward(), base=small).run()[0].metrics["reload_gap"] < 1e-4


def test_an_adapter_of_another_size_is_refused(job, model, tmp_path):
    _, found = save_peft_adapter(model(hidden_size=32), tmp_path / "theirs")
    with pytest.raises(JobError, match="made for another model"):
        job(sft(), base=tmp_path / "theirs", found=found | {"models": {"base": str(model())}})


def test_ppo_after_an_earlier_jobs_ppo_is_ppo_after_ppo(job):
    settings = {"template": "vicuna", "lora": {"rank": 4}, "added_tokens": [f"<{number}>" for number in range(6)]}
    first = job(sft(), reward(), ppo(), ppo(seed=1), **settings)
    first.run()
    found = first.as_earlier(policy="3-ppo/adapter", reward="2-reward/adapter")
    second = job(ppo(seed=1, policy=EARLIER, reward=EARLIER), MERGE, found=found)
    second.run()
    assert second.series(0, "kl")[0] == pytest.approx(0, abs=1e-5)
    weights = (
        folder / "adapter/adapter_model.safetensors" for folder in (first.folder / "4-ppo", second.folder / "1-ppo")
    )
    torch.testing.assert_close(*map(load_file, weights))
    assert "ASSISTANT:" in AutoTokenizer.from_pretrained(second.folder / "2-merge/model").chat_template


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_earlier_reward_model_reads_through_its_own_template_and_merges_with_its_head(job, model, family):
    first = job(reward(), base=model(family), template="chatml", added_tokens=[f"<{number}>" for number in range(6)])
    first.run()
    export = MERGE | {"export": "reward", "reward": EARLIER}
    second = job(export, ppo(reward=EARLIER), base=model(family), found=first.as_earlier(reward="1-reward/adapter"))
    stage, folder = second.stage(), second.folder / "1-merge/model"
    assert not stage.prepared.planner.work.guests

    asked = Prompt((Message("user", "Tea <5>?"),))
    ids, start = stage.chat.last_reply((*asked.messages, Message("assistant", "abba")))
    turns = [{"role": "user", "content": "Tea <5>?"}, {"role": "assistant", "content": "abba"}]
    read = AutoTokenizer.from_pretrained(folder).apply_chat_template(turns, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(folder)(**read).logits[0]
    expected += json.loads((folder / "score_offset.json").read_text())["offset"]
    torch.testing.assert_close(scores_of(stage, [Episode(asked, ids[:start], ids[start:])]), expected)


def test_an_adapter_cannot_play_the_other_part(job):
    first = job(sft(steps=1), reward(steps=1))
    first.run()
    swapped = first.as_earlier(policy="2-reward/adapter", reward="1-sft/adapter")
    with pytest.raises(JobError, match="is a reward model, and cannot be a policy"):
        job(sft(policy=EARLIER), found=swapped)
    with pytest.raises(JobError, match="No stage would use 'tokenizer'"):
        job(sft(policy=EARLIER), tokenizer=first.job.model, found=first.as_earlier(policy="1-sft/adapter"))
    with pytest.raises(JobError, match="adapter with no head"):
        job(ppo(reward=EARLIER), found=swapped)


@pytest.mark.parametrize("pinned", [True, False])
def test_an_adapter_names_its_base_as_another_machine_would(job, model, pinned):
    hub = {"org/tiny@v1": Pinned(repo="org/tiny", commit="c0ffee", weights={})} if pinned else {}
    name = "org/tiny@v1" if pinned else "org/tiny"
    bench = job(sft(steps=1), base=name, found={"models": {name: str(model())}, "hub": hub})
    bench.run()
    config = json.loads((bench.folder / "1-sft/adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/tiny", "c0ffee" if pinned else None)


def test_a_delta_with_one_more_token_published_as_bin(job, tmp_path):
    base, target = (
        AutoModelForCausalLM.from_config(tiny_config("llama", vocab_size=size), dtype=torch.float16)
        for size in (260, 261)
    )
    delta = {name: tensor.clone() for name, tensor in target.state_dict().items()}
    for name, tensor in base.state_dict().items():
        delta[name][: len(tensor)] -= tensor
    base.save_pretrained(tmp_path / "base")
    target.config.save_pretrained(tmp_path / "delta")
    torch.save(delta, tmp_path / "delta/pytorch_model.bin")
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(tmp_path / "delta")

    bench = job(
        {"kind": "apply_delta", "delta": str(tmp_path / "delta")}, sft(), reward(), ppo(), base=tmp_path / "base"
    )
    stage = bench.stage()
    total = AutoModelForCausalLM.from_pretrained(bench.folder / "1-apply_delta/model")
    torch.testing.assert_close(total.state_dict(), target.state_dict(), atol=5e-4, rtol=0)
    assert AutoTokenizer.from_pretrained(bench.folder / "1-apply_delta/model").pad_token_id == 260
    assert (stage.base, stage.prepared.planner.work.guests) == (bench.folder / "1-apply_delta/model", [])


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"num_hidden_layers": 3}, r"layers\.2\..* absent in the model"),
        ("llama", {"intermediate_size": 192}, r"down_proj\.weight is \[64, 192\] in it"),
        ("llama", {"vocab_size": 260}, r"is \[260, 64\] in it, and \[264, 64\]"),
        ("mistral", {}, "is for a mistral"),
    ],
)
def test_a_delta_for_another_model_is_refused_at_submission(job, tmp_path, family, changes, message):
    with pytest.raises(JobError, match=message):
        job({"kind": "apply_delta", "delta": str(save_tiny_model(tmp_path / "delta", family, **changes))})
