"""The newest policy as a whole model, which loads with transformers alone."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from onecard.pipeline.data.chat import Chat
from onecard.pipeline.memory.planner import GIB, Plan
from onecard.pipeline.model.adapter_files import load_adapter
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.model.loading import load_stock, load_tokenizer
from onecard.pipeline.model.merging import write_merged_weights
from onecard.pipeline.model.reloading import TOLERANCE, Probe, stock_logprobs
from onecard.pipeline.model.roles import Role
from onecard.pipeline.protocol import Metrics, Noted, Result
from onecard.pipeline.spec import POLICY_KINDS
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.training import ADAPTER, PROBE

PLAIN = Plan(tokens_per_pass=1024, recomputed_layers=0, logit_rows=128, rollout_rows=0, packed=False)


def merge(context: Context) -> Result:
    source = context.folder_of(context.order.source(POLICY_KINDS))
    base = context.order.inputs.models[context.order.job.model]
    policy = load_adapter(source / ADAPTER, base).role
    as_trained = Probe.model_validate_json((source / PROBE).read_bytes())

    def make(draft: Path) -> Metrics:
        stored_type = _write(base, policy, Chat(load_tokenizer(str(source / ADAPTER)), "auto"), draft)
        with TemporaryDirectory(dir=context.folder.path) as scratch:
            placement = _within_memory(context, scratch)
            unmerged = _unmerged(context, load_stock(AutoModelForCausalLM, base, **placement), policy, as_trained)
            context.device.release()
            merged = load_stock(AutoModelForCausalLM, str(draft), **placement)
            outputs = stock_logprobs(merged, as_trained, context.device)
        gap = unmerged.verify(outputs, max(TOLERANCE[stored_type], TOLERANCE[context.device.dtype]), "the merged model")
        drift = as_trained.gap(outputs)
        message = f"The merged model's log-probabilities differ from the trained one's by {drift:.2g} nats a token."
        context.folder.append_event(Noted(message=message))
        return {"reload_gap": gap, "drift": drift}

    return context.produce("model", make)


def _write(base: str, policy: Role, chat: Chat, folder: Path) -> torch.dtype:
    model = load_stock(AutoModelForCausalLM, base, dtype="auto")
    write_merged_weights(model, policy, folder)
    model.config.save_pretrained(folder)
    chat.save(folder)
    # The policy was trained on plain sampling, so the base's top-k, top-p and penalties are left behind.
    GenerationConfig(
        bos_token_id=chat.tokenizer.bos_token_id, eos_token_id=chat.stop_tokens, pad_token_id=chat.end_token
    ).save_pretrained(folder)
    return model.dtype


def _within_memory(context: Context, scratch: str) -> dict[str, Any]:
    """At 16 bits a 7B model fits neither the card nor a desktop's memory. What does not fit is read from disk."""
    share = context.order.card.budget_bytes // 2
    limits = {0: share, "cpu": 0} if context.device.is_gpu else {"cpu": min(share, 4 * GIB)}
    return {"dtype": context.device.dtype, "device_map": "auto", "max_memory": limits, "offload_folder": scratch}


def _unmerged(context: Context, base: Any, policy: Role, probe: Probe) -> Probe:
    """What the merged model must compute: the adapter on the base's own weights, whatever training quantised."""
    backbone = Backbone(base, context.device, PLAIN)
    role = policy.frozen(context.device.place, context.device.dtype)
    outputs = backbone.measure(role, probe.predicting(), partial(backbone.logprobs, role))
    return Probe(rows=probe.rows, outputs=torch.cat(outputs).tolist())
