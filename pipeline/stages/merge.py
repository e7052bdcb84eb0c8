"""The newest policy as a whole model, which loads with transformers alone."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from onecard.pipeline.errors import JobError
from onecard.pipeline.model.adapter_files import load_adapter
from onecard.pipeline.model.loading import load_stock, load_tokenizer
from onecard.pipeline.model.merging import share_kept, write_merged_weights
from onecard.pipeline.model.reloading import TOLERANCE, Probe, stock_outputs, with_adapter
from onecard.pipeline.protocol import Metrics, Noted, Result
from onecard.pipeline.spec import POLICY_KINDS
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.training import ADAPTER, PROBE


def merge(context: Context) -> Result:
    source, device = context.source(POLICY_KINDS), context.device
    adapter, base = source / ADAPTER, context.order.inputs.models[context.order.job.model]
    as_trained = Probe.model_validate_json((source / PROBE).read_bytes())

    def make(draft: Path) -> Metrics:
        stored_type = _write(base, adapter, draft)
        adapted, merged = with_adapter(adapter, base).get_base_model(), load_stock(AutoModelForCausalLM, str(draft))
        # A small fine-tune hides within the outputs' rounding, so the weights are compared too.
        if not 0.5 < (kept := share_kept(adapted, merged)) < 1.5:
            raise JobError(f"The merged weights hold {kept:.0%} of the fine-tune, so they were not published.")
        with device.phase("check"):
            # What the merged model must compute: the adapter on the base's own weights, whatever training quantised.
            expected, outputs = (
                stock_outputs(model, as_trained, device, quantized=False) for model in (adapted, merged)
            )
        unmerged = Probe(rows=as_trained.rows, outputs=expected.tolist())
        gap = unmerged.verify(outputs, max(TOLERANCE[stored_type], TOLERANCE[device.dtype]), "the merged model")
        drift = as_trained.gap(outputs)
        message = f"The merged model's log-probabilities differ from the trained one's by {drift:.2g} nats a token."
        context.folder.append_event(Noted(message=message))
        return {"reload_gap": gap, "drift": drift, "update_kept": kept} | device.take_counts()

    return context.produce("model", make)


def _write(base: str, adapter: Path, folder: Path) -> torch.dtype:
    model = load_stock(AutoModelForCausalLM, base)
    write_merged_weights(model, load_adapter(adapter, base).role, folder)
    for part in (model.config, load_tokenizer(str(adapter)), GenerationConfig.from_pretrained(adapter)):
        part.save_pretrained(folder)
    return model.dtype
