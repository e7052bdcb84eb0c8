"""A stage's own code on fake tensors, which have shapes and no data, for a machine with no GPU.

It counts the tensors that would be alive on the card. It cannot see the CUDA context, the allocator's rounding or a
kernel's scratch space. Attention is the memory-efficient operator, which a card without flash attention picks.
"""

from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch
from bitsandbytes.nn import Params4bit
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.live_bytes import LiveBytes
from onecard.pipeline.memory import moves
from onecard.pipeline.memory.device import Device
from onecard.pipeline.memory.facts import Storage
from onecard.pipeline.memory.footprint import PROBE_ROWS, PROBE_TOKENS
from onecard.pipeline.model import attention, reloading
from onecard.pipeline.model.adapter_files import SavedAdapter, save_adapter
from onecard.pipeline.model.engine import Engine
from onecard.pipeline.model.loading import load_config, skeleton
from onecard.pipeline.model.roles import Head
from onecard.pipeline.model.sampling import Reply
from onecard.pipeline.preparation import Prepared, prepare
from onecard.pipeline.protocol import StageFolder
from onecard.pipeline.spec import Training
from onecard.pipeline.stages import training
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.kinds import ALGORITHMS

aten = torch.ops.aten
FAKE = torch.device("meta")


class FakeCard(LiveBytes):
    """What is read back from it is 1 as a number, and 0 in a tensor. No two of its tensors are equal."""

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        if kernel is aten._local_scalar_dense.default and args[0].is_meta:
            return 1
        if kernel is aten.equal.default and args[0].is_meta:
            return False
        if kernel is aten._to_copy.default and args[0].is_meta and (kwargs.get("device") or FAKE) != FAKE:
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        return super().__torch_dispatch__(kernel, types, args, kwargs)

    def track(self, tensors):
        super().track([tensor for tensor in tensors if torch.is_tensor(tensor) and tensor.is_meta])

    def on_host(self, tensor):
        """Fake too, and not counted."""
        self.exempt(tensor)
        return tensor

    def load(self, auto_class, folder, **_):
        # In fp32, so that placing a weight makes a copy, as moving it to a card would.
        with _disable_current_modes():
            model = skeleton(auto_class, load_config(folder)).float().eval().requires_grad_(False)
        for weight in model.parameters():
            self.on_host(weight)
        return model

    def empty_on_host(self, shape, dtype):
        with _disable_current_modes():
            return self.on_host(torch.empty(shape, dtype=dtype, device=FAKE))


class FakeDevice(Device):
    def __init__(self, card, precision):
        super().__init__(card.model_copy(update={"device": "cpu"}), precision)
        self.place = FAKE

    def upload(self, tensors):
        return [tensor.clone() for tensor in tensors]


def _attention(query, key, value, mask=None, *, attn_mask=None, is_causal=False, scale=None, **_):
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    return aten._scaled_dot_product_efficient_attention(query, key, value, None, True, is_causal=is_causal)[0]


class _FusedNorm(torch.autograd.Function):
    """Keeps what CUDA's kernel keeps: its input, and a number for each token. torch would spell it out in fp32."""

    @staticmethod
    def forward(ctx, x, *_):
        ctx.save_for_backward(x, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, by_out):
        return torch.empty_like(ctx.saved_tensors[0]), None, None, None


def _longest_replies(sample):
    def sample_to_the_limit(engine, policy, prompts, noise, *rest):
        sample(engine, policy, prompts, noise, *rest)
        with _disable_current_modes():
            numbers = torch.zeros(2, noise.shape[1])
        return [Reply(ids, *numbers) for ids in np.random.default_rng(0).integers(4, 200, noise.shape, np.int32)]

    return sample_to_the_limit


def _stand_ins(card):
    """For all that needs real data, or a real card."""
    return [
        patch.object(training, "load_stock", card.load),
        patch.object(reloading, "load_stock", card.load),
        patch.object(moves, "_allocate", lambda tensors, _: [card.empty_on_host(t.shape, t.dtype) for t in tensors]),
        patch.object(moves, "host_memory", lambda size, _: card.empty_on_host(size, torch.uint8)),
        patch.object(attention, "scaled_dot_product_attention", _attention),
        patch.object(torch.nn.functional, "scaled_dot_product_attention", _attention),
        patch.object(torch.nn.functional, "rms_norm", _FusedNorm.apply),
        patch.object(Params4bit, "to", Params4bit._quantize),
        patch.object(Engine, "sample", _longest_replies(Engine.sample)),
        patch("torch.optim.adam._device_dtype_check_for_fused"),
        # Loss scaling works in place.
        patch("torch.amp.GradScaler", lambda *_, **__: torch.amp.grad_scaler.GradScaler("cpu", enabled=False)),
    ]


def trace(folder: StageFolder) -> int:
    """The peak of the stage's live tensors: through loading, one step and the check of what it would save."""
    order, card = folder.read_order(), FakeCard([])
    context, stage = Context(order, folder), order.job.stages[order.index]
    vars(context)["device"] = device = FakeDevice(order.card, order.job.precision)
    prepared = prepare(order, stage) if isinstance(stage, Training) else None
    with ExitStack() as stack:
        for manager in (*_stand_ins(card), card):
            stack.enter_context(manager)
        storage = _step(context, stage, prepared) if prepared else Storage()
        device.release()
        model = reloading.load_whole(order.inputs.with_weights(order.job)[order.job.model])
        reloading.stock_outputs(
            model, reloading.Probe(rows=[[5] * PROBE_TOKENS] * PROBE_ROWS, outputs=[]), device, storage
        )
    return card.peak


def _step(context: Context, stage: Training, prepared: Prepared) -> Storage:
    algorithm = ALGORITHMS[stage.kind](context, stage, prepared)
    if prepared.plan.moments_on_host:
        algorithm.optimiser.keep_moments_on_host()
    algorithm.update(1)
    # The next stage needs some adapter, and the untrained one is as large.
    head = Head.zero(algorithm.backbone.vocabulary.width) if stage.kind == "reward" else None
    output = context.folder.path / "adapter"
    save_adapter(output, SavedAdapter(algorithm.received.role, head), algorithm.backbone.model, "base", None)
    prepared.chat.tokenizer.save_pretrained(output)
    return prepared.planner.work.storage
