"""The newest policy or reward model as a whole model, which loads with transformers alone."""

from pathlib import Path

from transformers import GenerationConfig

from onecard.pipeline.data.chat import Chat
from onecard.pipeline.data.rows import Message
from onecard.pipeline.errors import JobError
from onecard.pipeline.kept import Kept
from onecard.pipeline.lineage import Learnt
from onecard.pipeline.memory.facts import Storage
from onecard.pipeline.model.adapter_files import SavedAdapter, load_adapter, read_offset, write_offset
from onecard.pipeline.model.loading import load_tokenizer
from onecard.pipeline.model.merging import share_kept, write_merged
from onecard.pipeline.model.modelfile import write_modelfile
from onecard.pipeline.model.reloading import Probe, load_base, load_whole, stock_outputs, verify_outputs, with_adapter
from onecard.pipeline.model.roles import Role
from onecard.pipeline.model.tokenizer_files import save_tokenizer
from onecard.pipeline.protocol import Metrics, Noted, Result
from onecard.pipeline.spec import Merge
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.sources import Sources
from onecard.pipeline.stages.training import PROBE, plain_sampling

_ANY_CONVERSATION = Message("user", "What is the capital of France?"), Message("assistant", "It is Paris.")


class MergeStage:
    def __init__(self, context: Context, stage: Merge) -> None:
        job, sources = context.order.job, Sources(context)
        self.context, self.scoring = context, stage.export == "reward"
        self.learnt: Learnt = sources.lineage.start(context.order.index)
        self.base, self.source = sources.folder(self.learnt.base), sources.folder(self.learnt.newest)
        made_here = self.learnt.newest.stage is not None or self.learnt.newest.name in job.earlier()
        self.probe = self.source.parent / PROBE
        self.trained = made_here and (self.probe.exists() or Kept.read(self.source.parent) is not None)
        # What onecard has trained keeps the tokenizer and the template that it was trained with.
        if self.trained:
            self.chat = Chat(load_tokenizer(self.source), "auto")
        else:
            self.chat = Chat(
                load_tokenizer(context.order.inputs.tokenizer_folder(job, self.learnt.tokenizer)), job.template
            )

    def run(self) -> Result:
        return self.context.produce("model", self._make)

    def _make(self, draft: Path) -> Metrics:
        self._write(draft)
        device, probe = self.context.device, self._probe()
        unmerged = (
            with_adapter(self.source, self.base, self.chat.tokenizer).get_base_model()
            if self.learnt.adapter
            else load_whole(self.base)
        )
        merged = load_whole(draft)
        # A small fine-tune hides within the outputs' rounding, so the weights are compared too.
        if not 0.5 < (kept := share_kept(unmerged, merged)) < 1.5:
            raise JobError(f"The merged weights hold {kept:.0%} of the fine-tune, so they were not published.")
        with device.phase("check"):
            # What the merged model must compute: the adapter on the base's own weights, whatever training quantised.
            expected = stock_outputs(unmerged, probe, device, Storage()) + read_offset(self.source)
            outputs = stock_outputs(merged, probe, device, Storage()) + read_offset(draft)
        gap = verify_outputs(outputs, Probe(rows=probe.rows, outputs=expected.tolist()), device.dtype, merged.dtype)
        metrics = {"reload_gap": gap, "update_kept": kept} | device.take_counts()
        if probe.outputs:
            metrics["drift"] = drift = probe.gap(outputs)
            what, unit = ("scores", "") if self.scoring else ("log-probabilities", " nats a token")
            message = f"The merged model's {what} differ from the trained one's by {drift:.2g}{unit}."
            self.context.folder.append_event(Noted(message=message))
        return metrics

    def _write(self, folder: Path) -> None:
        model = load_base(self.base, self.chat.tokenizer, scoring=self.scoring)
        saved = load_adapter(self.source, model) if self.learnt.adapter else SavedAdapter(Role())
        write_merged(model, saved.role, saved.head, folder)
        save_tokenizer(self.chat.tokenizer, folder)
        if not self.scoring:
            sampling = GenerationConfig.from_pretrained(self.source) if self.trained else plain_sampling(self.chat)
            sampling.save_pretrained(folder)
            write_modelfile(folder)
        elif saved.head is None:  # A whole reward model. An adapter's offset is written with its head.
            write_offset(folder, read_offset(self.source))

    def _probe(self) -> Probe:
        """With outputs only if a stage recorded them as it trained."""
        if self.trained and self.probe.exists():
            return Probe.model_validate_json(self.probe.read_bytes())
        return Probe(rows=[self.chat.encode(_ANY_CONVERSATION).tolist()], outputs=[])
