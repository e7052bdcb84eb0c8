"""What the stages that train an adapter have in common: load, run the loop, save, and verify what was saved."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from onecard.pipeline.model.adapter_files import load_adapter, save_adapter
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.model.loading import load_stock, placed_on
from onecard.pipeline.model.reloading import Probe, verify_adapter
from onecard.pipeline.model.roles import Role
from onecard.pipeline.preparation import Prepared, prepare
from onecard.pipeline.protocol import Metrics, Noted, Result
from onecard.pipeline.spec import POLICY_KINDS, Training
from onecard.pipeline.stages.context import Context
from onecard.pipeline.train.loop import Algorithm, Loop

ADAPTER = "adapter"
PROBE = "probe.json"
PROBE_ROWS, PROBE_TOKENS = 4, 128


def _placement(context: Context) -> dict[str, Any]:
    return placed_on(context.device, quantized=context.order.job.quantization == "nf4")


class AdapterStage(Algorithm):
    def __init__(self, context: Context, prepared: Prepared, seed: int) -> None:
        super().__init__()
        self.context, self.prepared, self.device = context, prepared, context.device
        self.generator = torch.Generator().manual_seed(seed)
        model = load_stock(AutoModelForCausalLM, prepared.base, **_placement(context))
        self.backbone = Backbone(model, self.device, prepared.plan)

    @abstractmethod
    def export(self, folder: Path) -> Probe:
        """Save the adapter, and say what a reloaded one must compute."""

    def received_policy(self) -> Role:
        """A copy to train of the newest policy, or a new one."""
        order = self.context.order
        if (index := order.job.newest(POLICY_KINDS, before=order.index)) is not None:
            policy = load_adapter(self.context.folder_of(index) / ADAPTER, self.prepared.base).role
        else:
            end_row = self.backbone.vocabulary.untrained_row(self.prepared.chat.end_token)
            policy = replace(self.backbone.new_role(order.job.lora, self.generator), end_row=end_row)
        return policy.trainable(self.device.place)

    def export_policy(self, policy: Role, folder: Path) -> Probe:
        save_adapter(folder, self.backbone.model, self.prepared.base, policy, None)
        self.prepared.chat.save(folder)
        probe = Probe(rows=self.probe_rows(), outputs=[])
        outputs = self.backbone.measure(policy, probe.predicting(), partial(self.backbone.logprobs, policy))
        return Probe(rows=probe.rows, outputs=torch.cat(outputs).tolist())

    def probe_rows(self) -> list[list[int]]:
        """Each is closed as a finished reply is, so that the end token is compared too."""
        closing = self.prepared.chat.closing.tolist()
        starts = (example.rows[0].ids[:PROBE_TOKENS] for example in self.prepared.train[:PROBE_ROWS])
        return [ids.tolist()[: max(1, len(ids) - len(closing))] + closing for ids in starts]


def train_adapter(context: Context, stage: Training, build: Callable[[Prepared], AdapterStage]) -> Result:
    prepared = prepare(context.order, stage)
    print(
        f"{len(prepared.train):,} examples to train on, {len(prepared.held_out):,} held out. {prepared.plan}",
        flush=True,
    )
    for note in prepared.notes:
        context.folder.append_event(Noted(message=note))

    def make(draft: Path) -> Metrics:
        algorithm = build(prepared)
        metrics = Loop(algorithm, stage, prepared.steps, prepared.planner, context.folder, context.stop).run()
        probe = algorithm.export(draft)
        context.folder.write(PROBE, probe)
        del algorithm  # The stock model needs its memory.
        context.device.release()
        return metrics | {
            "reload_gap": verify_adapter(draft, prepared.base, _placement(context), probe, context.device)
        }

    return context.produce(ADAPTER, make)
