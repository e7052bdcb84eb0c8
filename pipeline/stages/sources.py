"""Where a running stage finds what it starts from, and what its exports call their base."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onecard.pipeline.hub.model_files import has_tokenizer
from onecard.pipeline.kept import Kept
from onecard.pipeline.lineage import Learnt, Lineage, Source, output_path
from onecard.pipeline.stages.context import Context


@dataclass(frozen=True)
class Sources:
    context: Context

    @cached_property
    def lineage(self) -> Lineage:
        return Lineage(self.context.order.job, self.context.order.inputs.bases)

    def folder(self, source: Source) -> Path:
        return self.lineage.folder(source, self.context.order.inputs, self.context.folder.path.parent)

    def tokenizer(self, learnt: Learnt) -> Path:
        """The one that it was saved with, if any."""
        order, own = self.context.order, self.folder(learnt.newest)
        return own if has_tokenizer(own) else order.inputs.tokenizer_folder(order.job, learnt.tokenizer)

    def public_name(self, source: Source) -> tuple[str, str | None]:
        """And its revision. Never the place where this server happens to keep it."""
        if source.stage is not None:
            return output_path(self.lineage.job, source.stage), None
        if source.name in self.lineage.job.earlier():
            folder = self.folder(source)  # JOB/STAGE/model, or JOB/STAGE/lent/STEP/model
            return "/".join(folder.parts[-5 if Kept.read(folder.parent) else -3 :]), None
        pinned = self.context.order.inputs.hub.get(source.name)
        return (pinned.repo, pinned.commit) if pinned else (source.name, None)
