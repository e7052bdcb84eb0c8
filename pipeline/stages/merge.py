"""The newest policy as a whole model, which loads with transformers alone."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from onecard.pipeline.data.chat import Chat
from onecard.pipeline.model.adapter_files import load_adapter
from onecard.pipeline.model.loading import load_stock, load_tokenizer
from onecard.pipeline.model.merging import write_merged_weights
from onecard.pipeline.model.reloading import TOLERANCE, Probe, stock_outputs, with_adapter
from onecard.pipeline.model.roles import Role
from onecard.pipeline.protocol import Metrics, Noted, Result
from onecard.pipeline.spec import POLICY_KINDS
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.training import ADAPTER, PROBE


def merge(context: Context) -> Result:
    source, device = context.source(POLICY_KINDS), context.device
    adapter, base = source / ADAPTER, context.order.inputs.models[context.order.job.model]
    as_trained = Probe.model_validate_json((source / PROBE).read_bytes())

    def make(draft: Path) -> Metrics:
        stored_type = _write(base, load_adapter(adapter, base).role, Chat(load_tokenizer(str(adapter)), "auto"), draft)
        with device.phase("check"):
            # What the merged model must compute: the adapter on the base's own weights, whatever training quantised.
            expected = stock_outputs(with_adapter(adapter, base).get_base_model(), as_trained, device, quantized=False)
            device.release()
            outputs = stock_outputs(load_stock(AutoModelForCausalLM, str(draft)), as_trained, device, quantized=False)
        unmerged = Probe(rows=as_trained.rows, outputs=expected.tolist())
        gap = unmerged.verify(outputs, max(TOLERANCE[stored_type], TOLERANCE[device.dtype]), "the merged model")
        drift = as_trained.gap(outputs)
        message = f"The merged model's log-probabilities differ from the trained one's by {drift:.2g} nats a token."
        context.folder.append_event(Noted(message=message))
        return {"reload_gap": gap, "drift": drift} | device.take_counts()

    return context.produce("model", make)


def _write(base: str, policy: Role, chat: Chat, folder: Path) -> torch.dtype:
    model = load_stock(AutoModelForCausalLM, base)
    write_merged_weights(model, policy, folder)
    model.config.save_pretrained(folder)
    chat.save(folder)
    # The policy was trained on plain sampling, so the base's top-k, top-p and penalties are left behind.
    GenerationConfig(
        bos_token_id=chat.tokenizer.bos_token_id, eos_token_id=chat.stop_tokens, pad_token_id=chat.end_token
    ).save_pretrained(folder)
    return model.dtype
