"""What the stages that train have in common: load, run the loop, save, and verify what was saved."""

import shutil
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from onecard.pipeline.data.chat import Chat
from onecard.pipeline.data.examples import Example
from onecard.pipeline.data.splits import epoch_batch
from onecard.pipeline.data.tokens import Ids
from onecard.pipeline.lineage import output_name
from onecard.pipeline.memory.footprint import PROBE_ROWS, PROBE_TOKENS
from onecard.pipeline.model.adapter_files import SavedAdapter, load_adapter, save_adapter
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.model.loading import load_stock
from onecard.pipeline.model.merging import write_merged
from onecard.pipeline.model.new_tokens import find_new_tokens, grow_vocabulary
from onecard.pipeline.model.reloading import Probe, load_base, verify_adapter, verify_model
from onecard.pipeline.model.roles import Head, Role
from onecard.pipeline.model.starting import every_weight, new_adapter, with_token_rows
from onecard.pipeline.model.tokenizer_files import save_tokenizer
from onecard.pipeline.preparation import MOST_ROWS, Prepared, prepare
from onecard.pipeline.protocol import Metrics, Noted, Result
from onecard.pipeline.spec import Training
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.sources import Sources
from onecard.pipeline.train.fitting import Fitting
from onecard.pipeline.train.loop import Algorithm, Loop

PROBE = "probe.json"


def load_start(
    sources: Sources, prepared: Prepared, fresh: Callable[[PreTrainedModel], Role] | None = None
) -> tuple[PreTrainedModel, SavedAdapter]:
    """The stock model and the role that a stage starts from, on the host. `fresh` makes one if it has none."""
    chat, base = prepared.chat, sources.folder(prepared.start.base)
    model = load_stock(AutoModelForCausalLM, base)
    new_tokens = find_new_tokens(chat, base, model.config.get_text_config().vocab_size)
    grow_vocabulary(model, len(chat.tokenizer))
    if prepared.start.adapter:
        saved = load_adapter(sources.folder(prepared.start.adapter), model)
    else:
        saved = SavedAdapter(fresh(model) if fresh else Role())
    end_token = chat.end_token if prepared.planner.work.needs_logits else None
    return model, replace(saved, role=with_token_rows(saved.role, model, new_tokens, end_token))


class TrainingStage(Algorithm):
    head: Head | None = None
    """Only a reward model has one."""
    temperature = 1.0
    """At which the policy is trained, and so is to be sampled."""

    def __init__(self, context: Context, prepared: Prepared) -> None:
        super().__init__()
        self.context, self.prepared, self.device = context, prepared, context.device
        self.sources, self.resources = Sources(context), ExitStack()
        work, lora = prepared.planner.work, context.order.job.lora
        self.generator = torch.Generator().manual_seed(work.stage.seed)
        self.base = self.sources.folder(prepared.start.base)
        fresh = None if work.full else partial(new_adapter, lora=lora, generator=self.generator)
        model, self.received = load_start(self.sources, prepared, fresh)
        role = every_weight(self.received.role, model, logits=work.needs_logits) if work.full else self.received.role
        self.backbone = Backbone(model, self.device, prepared.plan, work.storage, logits=work.needs_logits)
        self.role = replace(role, dropout=lora.dropout * work.dropout).trainable(self.device.place)

    @abstractmethod
    def export(self, folder: Path) -> Probe:
        """Save what was trained, and say what a reloaded one must compute."""

    def begin(self, step: int) -> list[Example]:
        """A step's batch. Its dropout follows from the seed and the step too, so a resumed run has the same."""
        work = self.prepared.planner.work
        self.backbone.noise.manual_seed(int(np.random.SeedSequence([work.stage.seed, step]).generate_state(1)[0]))
        return epoch_batch(self.prepared.train, work.batch_size, work.stage.seed, step)

    def save(self, folder: Path) -> None:
        shutil.copytree(self._text_settings, folder, dirs_exist_ok=True)
        if self.role.weights:
            base = load_base(self.base, self.prepared.chat.tokenizer, scoring=bool(self.head))
            write_merged(base, self.role, self.head, folder)
        else:
            name, revision = self.sources.public_name(self.prepared.start.base)
            save_adapter(folder, SavedAdapter(self.role, self.head), self.backbone.model, name, revision)

    def save_as_it_stands(self, parent: Path) -> None:
        self.save(parent / output_name(self.context.order.job, self.context.order.index))

    def save_text_settings(self, folder: Path) -> None:
        """The files that no step changes."""
        plain_sampling(self.prepared.chat, self.temperature).save_pretrained(folder)
        save_tokenizer(self.prepared.chat.tokenizer, folder)

    @cached_property
    def _text_settings(self) -> Path:
        """Saved once, and then copied: a tokenizer is slow to save."""
        scratch = self.resources.enter_context(TemporaryDirectory(".partial", dir=self.context.folder.path))
        # Within it, because a copy of the folder takes its mode, and only its owner may enter a temporary one.
        (folder := Path(scratch, "files")).mkdir()
        self.save_text_settings(folder)
        return folder

    def export_policy(self, folder: Path, texts: Iterable[Ids]) -> Probe:
        self.save(folder)
        probe = Probe(rows=probe_rows(texts), outputs=[])
        outputs = self.backbone.measure(self.role, probe.predicting(), partial(self.backbone.logprobs, self.role))
        return Probe(rows=probe.rows, outputs=torch.cat(outputs).tolist())


def plain_sampling(chat: Chat, temperature: float = 1.0) -> GenerationConfig:
    """As in training: the base's top-k, top-p and penalties are left behind."""
    tokens = {"bos_token_id": chat.tokenizer.bos_token_id, "eos_token_id": chat.stop_tokens}
    return GenerationConfig(do_sample=True, top_k=0, temperature=temperature, pad_token_id=chat.end_token, **tokens)


def count_tokens(batch: Iterable[Example]) -> int:
    return sum(len(row.ids) for example in batch for row in example.rows)


def probe_rows(texts: Iterable[Ids]) -> list[list[int]]:
    """A long one keeps its BOS and its end, where the reply is."""
    return [[int(ids[0]), *ids[1:][1 - PROBE_TOKENS :].tolist()] for ids in islice(texts, PROBE_ROWS)]


def train(context: Context, stage: Training, build: Callable[[Prepared], TrainingStage]) -> Result:
    prepared, device = prepare(context.order, stage, context.folder.tokens), context.device
    print(f"{len(prepared.train):,} examples to train on, {len(prepared.held_out):,} held out.", prepared.plan)
    # Of a smaller dataset, the check at submission has said all this.
    for note in prepared.notes if prepared.rows_read >= MOST_ROWS else ():
        context.folder.append_event(Noted(message=note))

    fitting = Fitting(prepared.planner, prepared.plan, device, context.folder)

    def run(draft: Path) -> tuple[Metrics, Probe]:
        algorithm = fitting.attempt("Loading", lambda: build(replace(prepared, plan=fitting.plan)))
        with algorithm.resources:
            loop = Loop(algorithm, stage, fitting, context.folder, context.stop)
            return loop.run(), loop.attempt("Saving", partial(algorithm.export, draft))

    def verify(draft: Path, probe: Probe) -> float:
        if stage.full:
            return verify_model(draft, probe, device)
        base = Sources(context).folder(prepared.start.base)
        return verify_adapter(draft, base, probe, device, prepared.planner.work.storage)

    def make(draft: Path) -> Metrics:
        metrics, probe = run(draft)
        context.folder.write(PROBE, probe)
        device.release()
        return metrics | {"reload_gap": fitting.attempt("The check of what was saved", partial(verify, draft, probe))}

    return context.produce(output_name(context.order.job, context.order.index), make)
