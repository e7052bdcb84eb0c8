"""What the stages that train an adapter have in common: load, run the loop, save, and verify what was saved."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from onecard.pipeline.data.tokens import Ids
from onecard.pipeline.memory.footprint import PROBE_ROWS, PROBE_TOKENS
from onecard.pipeline.model.adapter_files import load_adapter, save_adapter
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.model.loading import load_stock
from onecard.pipeline.model.reloading import Probe, verify_adapter
from onecard.pipeline.model.roles import Role
from onecard.pipeline.preparation import MOST_ROWS, Prepared, prepare
from onecard.pipeline.protocol import Metrics, Noted, Result
from onecard.pipeline.spec import POLICY_KINDS, Training
from onecard.pipeline.stages.context import Context
from onecard.pipeline.train.fitting import Fitting
from onecard.pipeline.train.loop import Algorithm, Loop

ADAPTER = "adapter"
PROBE = "probe.json"


class AdapterStage(Algorithm):
    def __init__(self, context: Context, prepared: Prepared, seed: int) -> None:
        super().__init__()
        self.context, self.prepared, self.device = context, prepared, context.device
        self.generator = torch.Generator().manual_seed(seed)
        model, work = load_stock(AutoModelForCausalLM, prepared.base), prepared.planner.work
        self.backbone = Backbone(model, self.device, prepared.plan, quantized=work.quantized, logits=work.needs_logits)

    @abstractmethod
    def export(self, folder: Path) -> Probe:
        """Save the adapter, and say what a reloaded one must compute."""

    def received_policy(self) -> Role:
        """A copy to train of the newest policy, or a new one."""
        order = self.context.order
        if order.job.newest(POLICY_KINDS, before=order.index) is not None:
            policy = load_adapter(self.context.source(POLICY_KINDS) / ADAPTER, self.prepared.base).role
        else:
            end_row = self.backbone.vocabulary.untrained_row(self.prepared.chat.end_token)
            policy = replace(self.backbone.new_role(order.job.lora, self.generator), end_row=end_row)
        return policy.trainable(self.device.place)

    def export_policy(self, policy: Role, folder: Path, texts: Iterable[Ids], temperature: float = 1.0) -> Probe:
        chat = self.prepared.chat
        save_adapter(folder, self.backbone.model, self.prepared.base, policy, None)
        chat.save(folder)
        # Plain sampling, as in training: the base's top-k, top-p and penalties are left behind.
        tokens = {"bos_token_id": chat.tokenizer.bos_token_id, "eos_token_id": chat.stop_tokens}
        GenerationConfig(
            do_sample=True, top_k=0, temperature=temperature, pad_token_id=chat.end_token, **tokens
        ).save_pretrained(folder)
        probe = Probe(rows=probe_rows(texts), outputs=[])
        outputs = self.backbone.measure(policy, probe.predicting(), partial(self.backbone.logprobs, policy))
        return Probe(rows=probe.rows, outputs=torch.cat(outputs).tolist())


def probe_rows(texts: Iterable[Ids]) -> list[list[int]]:
    """A long one keeps its BOS and its end, where the reply is."""
    return [[int(ids[0]), *ids[1:][1 - PROBE_TOKENS :].tolist()] for ids in islice(texts, PROBE_ROWS)]


def train_adapter(context: Context, stage: Training, build: Callable[[Prepared], AdapterStage]) -> Result:
    prepared, device = prepare(context.order, stage), context.device
    print(f"{len(prepared.train):,} examples to train on, {len(prepared.held_out):,} held out.", prepared.plan)
    # Of a smaller dataset, the check at submission has said all this.
    for note in prepared.notes if prepared.rows_read >= MOST_ROWS else ():
        context.folder.append_event(Noted(message=note))

    fitting = Fitting(prepared.planner, prepared.plan, device, context.folder)

    def train(draft: Path) -> tuple[Metrics, Probe]:
        algorithm = fitting.attempt("Loading", lambda: build(replace(prepared, plan=fitting.plan)))
        loop = Loop(algorithm, stage, fitting, context.folder, context.stop)
        return loop.run(), loop.attempt("Saving", partial(algorithm.export, draft))

    def make(draft: Path) -> Metrics:
        metrics, probe = train(draft)
        context.folder.write(PROBE, probe)
        device.release()
        check = partial(verify_adapter, draft, prepared.base, probe, device, quantized=prepared.planner.work.quantized)
        return metrics | {"reload_gap": fitting.attempt("The check of the saved adapter", check)}

    return context.produce(ADAPTER, make)
