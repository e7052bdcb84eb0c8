"""What only a GPU can show. Everything else that it runs is the code that the CPU tests cover."""

import numpy as np
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit

from onecard.pipeline.model.attention import Decode, LayerCache
from onecard.pipeline.model.engine import Engine
from onecard.pipeline.model.graphs import run_eagerly
from onecard.pipeline.model.roles import LowRank, Role
from onecard.pipeline.protocol import Card
from tests.tiny import save_tiny_classifier
from tests.workbench import MERGE, disturb, dpo, gradient, grpo, ppo, relative_gap, reward, sft

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ampere = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0), reason="needs Ampere or later"
)
PRECISIONS = [pytest.param("bf16", marks=ampere), "fp16"]


@pytest.fixture
def card():
    return Card(device="cuda", name="GPU", budget_bytes=4 * 2**30, capability=torch.cuda.get_device_capability())


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "falcon"])
def test_the_whole_pipeline_on_four_bits(job, model, card, family, precision):
    stages = sft(), reward(), ppo(minibatch_size=4), MERGE
    bench = job(*stages, base=model(family), card=card, quantization="nf4", precision=precision, template="chatml")
    assert max(result.metrics["reload_gap"] for result in bench.run()) < 0.05
    assert bench.series(2, "kl")[0] == pytest.approx(0, abs=0.1)  # Decoding rounds differently from a pass.
    assert torch.backends.cuda.flash_sdp_enabled() == (precision != "fp16")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_packed_and_padded_passes_give_the_same_gradient(job, model, card, precision):
    bench, gradients = job(sft(), base=model("mistral"), card=card, quantization="nf4", precision=precision), []
    for plan in ({"packed": False}, {"tokens_per_pass": 90, "recomputed_layers": 2}):
        stage = bench.stage(**plan)
        disturb(stage.policy)
        gradients.append(gradient(stage, lambda stage=stage: stage.update(1)))
    assert relative_gap(*gradients) < 0.05


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "opt", "gemma", "phi3", "gpt_neox"])
def test_graphs_give_the_eager_replies_rollout_after_rollout(job, model, card, family, precision):
    bench = job(
        reward(), ppo(max_new_tokens=20), base=model(family), card=card, quantization="nf4", precision=precision
    )
    stage = bench.stage(rollout_rows=4)
    eager = Engine(stage.backbone, stage.rollouts.sampling, run_eagerly)
    prompts = [example.rows[0].ids for example in stage.prepared.train] * 2
    for step in (1, 2, 3):
        disturb(stage.policy)
        stage.device.release()
        noise = stage.rollouts.sampling.noise(0, step, len(prompts))
        asked = stage.policy, prompts, noise, disturb(stage.value_head)
        for replayed, expected in zip(stage.rollouts.engine.sample(*asked), eager.sample(*asked), strict=True):
            assert np.array_equal(replayed.ids, expected.ids)
            torch.testing.assert_close(replayed[1:], expected[1:], atol=1e-3, rtol=0)


def test_the_other_stages(job, card):
    evaluate = {"kind": "evaluate", "replies": 8}
    results = job(sft(), reward(), dpo(), grpo(), evaluate, card=card, quantization="nf4").run()
    assert max(result.metrics["reload_gap"] for result in results[:-1]) < 0.05
    assert results[-1].metrics["replies"] == 8


def test_the_engine_samples_what_stock_generation_does(job, card):
    bench, replies = job(reward(), ppo(max_new_tokens=12), card=card, precision="fp32"), []
    for packed in (True, False):
        stage = bench.stage(packed=packed, rollout_rows=4)
        disturb(stage.policy)
        replies.append([episode.reply.tolist() for episode in stage.roll_out(stage.prepared.train, step=1)])
    assert replies[0] == replies[1]


def test_scaled_embeddings_can_wait_on_the_host(job, model, card):
    bench = job(reward(), base=model("gemma"), card=card, precision="fp32")
    losses = [bench.stage(embeddings_on_host=away).update(1).metrics["loss"] for away in (True, False)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_logits_are_not_rounded_to_16_bits(job, card, precision):
    vocabulary = job(sft(), card=card, precision=precision).stage().backbone.vocabulary
    states = torch.randn(9, 64).to(vocabulary.linear.weight)
    assert relative_gap(vocabulary.logits(states, Role()), states.double() @ vocabulary.linear.weight.double().T) < 1e-5


@pytest.mark.parametrize("quantization", ["nf4", "none"])
def test_a_plan_that_keeps_everything_on_the_host_learns_the_same(job, card, tmp_path, quantization):
    classifier = {"model": str(save_tiny_classifier(tmp_path / "judge")), "label": "POSITIVE"}
    bench = job(ppo(reward=classifier), card=card, precision="fp32", quantization=quantization, template="chatml")
    moves = dict.fromkeys(["backbone_leaves", "moments_on_host", "embeddings_on_host", "activations_on_host"], True)
    weights, uploads = [], []
    for plan in ({}, moves | {"streamed_layers": 1, "recomputed_layers": 2}):
        stage = bench.stage(**plan)
        if plan:
            stage.optimiser.keep_moments_on_host()
        for step in (1, 2, 3):
            stage.update(step)
        weights.append(torch.cat([tensor.flatten() for tensor in stage.optimiser.state()["weights"] if tensor.ndim]))
        uploads.append(stage.device.take_counts()["upload_bytes"])
    assert relative_gap(*weights) < 1e-3
    assert uploads[1] > 2 * uploads[0]


@pytest.mark.parametrize("own_base", [True, False])
def test_a_visitor_leaves_nothing_on_the_card(job, model, card, tmp_path, own_base):
    classifier = {"model": str(save_tiny_classifier(tmp_path / "judge")), "label": "POSITIVE"}
    stages = [reward(model=str(model("qwen2"))), ppo()] if own_base else [ppo(reward=classifier)]
    stage = job(*stages, card=card, quantization="nf4").stage()
    episodes = stage.roll_out(stage.prepared.train, step=1)
    first = stage.score(episodes, 1)[0]
    before = torch.cuda.memory_allocated()
    assert torch.equal(stage.score(episodes, 1)[0], first)
    assert torch.cuda.memory_allocated() == before
    assert {weight.device.type for weight in stage.rewards.scorers[0].classifier._model.parameters()} == {"cpu"}


@ampere
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "rank", "bias"),
    [(1, 64, 64, 1, False), (32, 4096, 4096, 16, False), (19, 11008, 512, 8, True), (150, 576, 1536, 80, True)],
)
def test_the_decode_kernel_against_bitsandbytes(rows, inputs, outputs, rank, bias):
    from onecard.pipeline.model.kernels.nf4_matmul import project

    torch.manual_seed(0)
    linear = Linear4bit(inputs, outputs, bias, quant_type="nf4").to("cuda", torch.bfloat16)
    x, down, up = (torch.randn(size).cuda().bfloat16() for size in [(rows, inputs), (rank, inputs), (outputs, rank)])
    scale = 0.5 / (inputs * rank) ** 0.5
    weight = dequantize_4bit(linear.weight.data, linear.weight.quant_state).float() + scale * up.float() @ down.float()
    expected = x.float() @ weight.T + (linear.bias if bias else 0)
    assert relative_gap(project(x, linear, LowRank(down, up), scale), expected) < 0.005


@ampere
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "window"), [(4, 4, 128, None), (28, 4, 128, 40), (8, 1, 256, None), (4, 2, 80, 1)]
)
def test_the_attention_kernel_against_torch(heads, kv_heads, width, window):
    from onecard.pipeline.model.kernels.cache_attention import KernelDecode

    torch.manual_seed(0)
    positions = torch.tensor([0, 1, 31, 32, 33, 149]).cuda()
    new = [torch.randn(6, 1, count, width).cuda().bfloat16().transpose(1, 2) for count in (heads, kv_heads, kv_heads)]
    ours = torch.randn(2, 6, kv_heads, 150, width).cuda().bfloat16()
    plain = ours.clone()
    actual = KernelDecode(LayerCache(*ours), positions)(*new, None, window)
    assert relative_gap(actual, Decode(LayerCache(*plain), positions)(*new, None, window)) < 0.005
    assert torch.equal(ours, plain)
