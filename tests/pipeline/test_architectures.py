"""Every architecture gives stock transformers' numbers, on whichever path it takes."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from onecard.pipeline.data.tokens import Tokens
from onecard.pipeline.memory.activations import LAYOUTS
from onecard.pipeline.model.engine import Engine
from onecard.pipeline.model.padded_engine import PaddedEngine
from onecard.pipeline.model.sampling import Sampling
from tests.tiny import EOS, FAMILIES, save_tiny_composite
from tests.workbench import MERGE, disturb, dpo, gradient, grpo, ppo, relative_gap, reward, sft

CAUSAL = sorted(FAMILIES.keys() - {"bert"})


def test_every_architecture_that_is_packed_is_tested():
    assert LAYOUTS.keys() <= set(CAUSAL)


@pytest.mark.parametrize("family", CAUSAL)
def test_the_whole_pipeline_runs_and_its_artifacts_reload(job, model, family):
    # These three ask nothing more of an architecture, so one packed and one padded stand for all.
    more = [dpo(), grpo(), {"kind": "evaluate", "replies": 4}] if family in ("gpt2", "falcon") else []
    bench = job(sft(), reward(), ppo(), *more, MERGE, base=model(family))
    results = bench.run()
    merged = bench.folder / bench.job.stage_name(len(results) - 1) / "model"
    published = (load_file(folder / "model.safetensors") for folder in (model(family), merged))
    assert len({frozenset((name, tensor.shape) for name, tensor in each.items()) for each in published}) == 1
    assert not more or results.pop(-2).metrics["replies"] == 4
    assert all(result.metrics["reload_gap"] < 1e-4 for result in results)
    assert results[-1].metrics["drift"] < 1e-4


@pytest.mark.parametrize("family", sorted(LAYOUTS))
def test_a_row_gives_the_same_logprobs_alone_padded_or_packed(job, model, family):
    rng = np.random.default_rng(0)
    prefix = rng.integers(4, 260, 11)
    ids = [np.r_[prefix[:shared], rng.integers(0, 260, own)] for shared, own in [(11, 9), (11, 2), (4, 30), (0, 5)]]
    rows = [Tokens.predicting(row.astype(np.int32), 1) for row in ids]
    stock = AutoModelForCausalLM.from_pretrained(model(family))
    alone = [stock(row[None]).logits[0, :-1].log_softmax(-1).gather(1, row[1:, None]) for row in map(torch.tensor, ids)]

    for packed in (True, False):
        stage = job(sft(), base=model(family)).stage(packed=packed, logit_rows=7)
        logprobs = stage.backbone.logprobs(stage.policy, rows, stage.backbone.states(stage.policy, rows))
        torch.testing.assert_close(logprobs, torch.cat(alone)[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", sorted(LAYOUTS))
def test_the_engine_samples_what_stock_generation_does(job, model, family):
    bench, replies = job(sft(), base=model(family)), []
    sampling = Sampling(temperature=1.0, max_new_tokens=12, stop_tokens=[EOS])
    for engine in (Engine, PaddedEngine):
        stage = bench.stage(packed=engine is Engine, rollout_rows=4, prefill_tokens=200)
        prompts = [example.rows[0].ids[:-2] for example in stage.prepared.train[:6]]
        sampled = engine(stage.backbone, sampling).sample(disturb(stage.policy), prompts, sampling.noise(0, 1, 6))
        replies.append([reply.ids.tolist() for reply in sampled])
    assert replies[0] == replies[1]


@pytest.mark.parametrize("family", sorted(LAYOUTS))
def test_kept_prompts_give_the_plain_update(job, model, family):
    # Prompts of one token and of many, some equal, in several passes and waves; and replies of uneven lengths.
    data = [{"prompt": text} for text in ("?", "On tea?", "On tea? Or on my old red bicycle?", "On the rain?")]
    bench = job(grpo(data=data, batch_size=16, reward={"function": "json"}), base=model(family), template="none")
    gradients = []
    for keeps in (False, True):
        stage = bench.stage(keeps_prompts=keeps, tokens_per_pass=40, rollout_rows=5)
        disturb(stage.policy)
        stage.rollouts.sampling.stop_tokens.extend(range(5, 264, 6))
        stage.score = lambda episodes, step: (torch.tensor([float(each.reply.sum()) for each in episodes]), {})
        gradients.append(gradient(stage, lambda stage=stage: stage.update(1)))
    assert relative_gap(*gradients) < 1e-4


def test_kept_prompts_give_the_plain_replies_in_shifts(job):
    data = [{"prompt": f"{number} " + "tea " * (40 if number < 2 else 5)} for number in range(16)]
    bench, replies = job(ppo(data=data, reward={"function": "json"}, batch_size=16), template="none"), []
    for keeps in (False, True):
        stage = bench.stage(keeps_prompts=keeps, rollout_rows=16, cache_tokens=400)
        replies.append([episode.reply.tolist() for episode in stage.roll_out(stage.prompts(1), 1)])
    assert replies[0] == replies[1]


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "falcon"])
def test_a_folded_adapter_gives_the_plain_replies_and_gradient(job, model, family):
    bench, replies, gradients = job(reward(), ppo(batch_size=16), base=model(family), template="chatml"), [], []
    for stage in (bench.stage(keeps_prompts=False), bench.stage(folds_adapters=False)):
        disturb(stage.policy)
        replies.append([episode.reply.tolist() for episode in stage.roll_out(stage.prompts(1), 1)])
        gradients.append(gradient(stage, lambda stage=stage: stage.update(1)))
    assert bench.stage().backbone.plan.folds_adapters
    assert replies[0] == replies[1]
    assert relative_gap(*gradients) < 1e-4


def test_rope_that_depends_on_the_longest_row_takes_the_padded_path(job, model):
    base = model("llama", rope_scaling=None)
    assert job(sft(), base=base).stage().backbone.plan.packed
    config = AutoModelForCausalLM.from_pretrained(base).config
    config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    config.save_pretrained(base)
    assert not job(sft(), base=base).stage().backbone.plan.packed


def test_a_language_model_that_is_one_part_of_its_config(job, tmp_path):
    stages = sft(), reward(), ppo(), MERGE, MERGE | {"export": "reward"}
    results = job(*stages, base=save_tiny_composite(tmp_path / "base")).run()
    assert max(result.metrics["reload_gap"] for result in results) < 1e-4
