"""What has been learnt of models and data, kept so that a plan needs no subprocess. Safe to delete."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from onecard.pipeline.checks import DataReport
from onecard.pipeline.hub.messages import Listing, PinModel, Snapshot
from onecard.pipeline.inputs import DataFile, Inputs, file_version
from onecard.pipeline.lineage import Lineage
from onecard.pipeline.memory.facts import AdapterShape, Shape
from onecard.pipeline.spec import DataKind, Evaluate, Job, Reading
from onecard.store.drafts import write_whole
from onecard.store.home import Home
from onecard.store.versions import model_versions

T = TypeVar("T")
_adapter = cache(TypeAdapter[Any])
_RELEASE = metadata.version("onecard")
"""Another may read the same files differently."""

_OF_JOB = {"template", "added_tokens"}
_OF_STAGE = {"kind", "max_length", "max_new_tokens", "seed", "max_rows", "eval_size"}
"""The settings that decide what becomes of a stage's rows, beside its data and its models."""
_WEIGHT_ENDINGS = ".safetensors", ".bin"


@dataclass(frozen=True)
class Entry(Generic[T]):
    home: Home
    kind: TypeAdapter[T]
    key: object
    """All that the value depends on."""

    def read(self) -> T | None:
        try:
            return self.kind.validate_json(self.path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write(self, value: T) -> T:
        self.home.create()
        write_whole(self.path, self.kind.dump_json(value))
        return value

    @property
    def path(self) -> Path:
        digest = hashlib.sha256(json.dumps([_RELEASE, self.key], sort_keys=True).encode()).hexdigest()
        return self.home.cache / f"{digest}.json"


@dataclass(frozen=True)
class Cache:
    home: Home

    def pin(self, wanted: PinModel) -> Entry[Snapshot]:
        return Entry(self.home, _adapter(Snapshot), ["pin", wanted.model_dump()])

    def listing(self, dataset: str, revision: str) -> Entry[Listing]:
        return Entry(self.home, _adapter(Listing), ["listing", dataset, revision])

    def imported(self, owner: str, split: object) -> Entry[str]:
        """The id of the dataset that a Hub split became."""
        return Entry(self.home, _adapter(str), ["imported", owner, split])

    def fetched(self, split: object) -> Entry[DataFile]:
        """A Hub split's file, with no server."""
        return Entry(self.home, _adapter(DataFile), ["fetched", split])

    def shape(self, folder: str) -> Entry[Shape | AdapterShape]:
        configs = model_versions(folder, "config.json") | model_versions(folder, "adapter_config.json")
        return Entry(self.home, _adapter(Shape | AdapterShape), ["shape", folder, configs])

    def rows(self, file: DataFile) -> Entry[dict[DataKind, int]]:
        return Entry(self.home, _adapter(dict[DataKind, int]), ["rows", _data_key(file)])

    def report(self, job: Job, index: int, inputs: Inputs) -> Entry[DataReport]:
        stage = job.stages[index]
        assert isinstance(stage, Reading)
        start = Lineage(job, inputs.bases).start(index)
        tokenizers = (str(inputs.tokenizer_folder(job, name)) for name in (start.base.name, start.tokenizer))
        models = [_model_key(folder) for folder in (inputs.models[start.base.name], *tokenizers)]
        # `evaluate` makes an earlier stage hold rows out, and then reads those.
        evaluated = any(isinstance(one, Evaluate) for one in job.stages)
        related = [one for one in job.stages if isinstance(one, Reading) and (evaluated or one is stage)]
        data = [[len(one.data), *(_data_key(inputs.datasets[name]) for name in one.datasets)] for one in related]
        settings = [job.model_dump(include=_OF_JOB), *(one.model_dump(include=_OF_STAGE) for one in (stage, *related))]
        return Entry(self.home, _adapter(DataReport), ["report", settings, models, data])


def _model_key(folder: str) -> object:
    """A tokenizer's files go by many names. Weights change no row, and may arrive later."""
    return [folder, {path: one for path, one in model_versions(folder).items() if not path.endswith(_WEIGHT_ENDINGS)}]


def _data_key(file: DataFile) -> object:
    return [str(file.path), file_version(file.path), file.name, file.columns]
