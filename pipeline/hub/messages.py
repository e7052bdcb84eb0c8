"""What the service asks of `python -m onecard.pipeline.hub`, and what that says back. Each is one line of JSON."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, JsonValue

from onecard.pipeline.checks import Refusal
from onecard.pipeline.inputs import Pinned
from onecard.pipeline.record import Record

Listed = dict[str, int | None]
"""Sizes by path in the repository. A mirror may list none."""


class Snapshot(Record):
    answer: Literal["snapshot"] = "snapshot"
    folder: Path
    """In the Hugging Face cache."""
    pinned: Pinned

    @property
    def whole(self) -> bool:
        return self.folder.is_dir() and all((self.folder / name).exists() for name in self.pinned.weights)


class Progress(Record):
    answer: Literal["progress"] = "progress"
    bytes: int
    outage: str | None = None
    """Why no more are coming for now."""


class Listing(Record):
    """A repository at one commit."""

    answer: Literal["listing"] = "listing"
    repo: str
    commit: str
    files: Listed
    subsets: JsonValue
    """The `configs` of a dataset's card, as the Hub has parsed them."""


class Split(Record):
    answer: Literal["split"] = "split"
    files: Listed
    ending: str
    """Of them all, such as `.jsonl.gz`."""


class Files(Record):
    answer: Literal["files"] = "files"
    paths: list[Path]


class Joined(Record):
    answer: Literal["joined"] = "joined"
    ending: str


class Online(Record):
    has_token: ClassVar[bool] = True


class Offline(Record):
    """Looks into what a stranger has published."""

    has_token: ClassVar[bool] = False


class PinModel(Online):
    ask: Literal["pin"] = "pin"
    repo: str
    revision: str
    weights: bool
    """False if only its tokenizer is wanted."""


class FetchWeights(Online):
    ask: Literal["weights"] = "weights"
    snapshot: Snapshot


class ListDataset(Online):
    ask: Literal["list"] = "list"
    repo: str
    revision: str
    known: Listing | None
    """The answer if the Hub gives none."""


class FindSplit(Offline):
    ask: Literal["find"] = "find"
    listing: Listing
    subset: str | None
    split: str


class FetchFiles(Online):
    ask: Literal["files"] = "files"
    repo: str
    commit: str
    files: Listed
    most_bytes: int
    folder: Path


class JoinFiles(Offline):
    ask: Literal["join"] = "join"
    paths: list[Path]
    ending: str
    target: Path


Request = Annotated[
    PinModel | FetchWeights | ListDataset | FindSplit | FetchFiles | JoinFiles, Field(discriminator="ask")
]
Response = Annotated[Snapshot | Progress | Listing | Split | Files | Joined | Refusal, Field(discriminator="answer")]
