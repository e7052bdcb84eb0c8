"""A stage's files as examples, by the tokenizer that it starts from and within its length limit."""

from collections.abc import Container, Iterable, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path

from onecard.pipeline.checks import SkippedRow
from onecard.pipeline.data.chat import Chat
from onecard.pipeline.data.dataset import read_rows
from onecard.pipeline.data.examples import Examples, tokenize
from onecard.pipeline.data.rows import Messages, Prompt, Row
from onecard.pipeline.data.splits import subset
from onecard.pipeline.data.token_cache import cache_name, tokenize_once
from onecard.pipeline.errors import JobError
from onecard.pipeline.inputs import DataFile
from onecard.pipeline.lineage import Lineage
from onecard.pipeline.memory.facts import AdapterShape, Shape
from onecard.pipeline.memory.workload import max_length, new_tokens
from onecard.pipeline.model.loading import load_tokenizer
from onecard.pipeline.model.new_tokens import find_new_tokens
from onecard.pipeline.protocol import Order
from onecard.pipeline.spec import Reading, Reward

Shapes = Mapping[str, Shape | AdapterShape]


class Tokenizing:
    def __init__(self, order: Order, stage: Reading, shapes: Shapes, most_rows: int | None, cache: Path | None) -> None:
        self._order, self._stage, self._most_rows, self._cache = order, stage, most_rows, cache
        job, inputs = order.job, order.inputs
        self.start = Lineage(job, inputs.bases).start(order.index)
        shape = shapes[self.start.base.name]
        assert isinstance(shape, Shape)
        self._tokenizer_folder = inputs.tokenizer_folder(job, self.start.tokenizer)
        self.chat = Chat(load_tokenizer(self._tokenizer_folder), job.template, job.added_tokens)
        own_tokenizer = inputs.tokenizer_folder(job, self.start.base.name)
        self.new_tokens = find_new_tokens(self.chat, own_tokenizer, shape.vocabulary)
        self._limit, self.reply_room = max_length(stage, shape), 0
        if reply := new_tokens(stage):
            # A reply that was cut off is closed before it is scored, and that must fit the model too.
            self.reply_room = room = reply + len(self.chat.closing)
            self._limit = min(self._limit - reply, (shape.positions or self._limit + room) - room)

    def read(self, names: list[str], max_rows: int | None = None, only: Container[Messages] | None = None) -> Examples:
        """`only` picks rows by their prompts."""
        stage, files = self._stage, [self._order.inputs.datasets[name] for name in names]
        rows: Iterable[Row | SkippedRow] = chain.from_iterable(read_rows(file, stage.data_kind) for file in files)
        if only is not None:
            rows = (row for row in rows if isinstance(row, Prompt) and row.messages in only)
        rows = islice(subset(rows, max_rows, stage.seed) if max_rows else rows, self._most_rows)
        as_tokens = partial(tokenize, chat=self.chat, limit=self._limit, scored=isinstance(stage, Reward))
        if self._cache and only is None:
            examples = tokenize_once(list(rows), as_tokens, self._cache / self._cache_name(files, max_rows))
        else:
            examples = as_tokens(rows)
        if files and not examples.kept:
            origin = ", ".join(file.name for file in files)
            raise JobError(f"no row of {origin} can be used: {'; '.join(examples.losses())}.")
        return examples

    def is_whole(self, rows_read: int) -> bool:
        """False if reading may have stopped short, so as not to keep the user waiting."""
        return rows_read != self._most_rows or rows_read == self._stage.max_rows

    def _cache_name(self, files: list[DataFile], max_rows: int | None) -> str:
        stage, job = self._stage, self._order.job
        picked = stage.kind, [(file.name, file.columns) for file in files], max_rows, stage.seed
        sources = [*(file.path for file in files), *sorted(self._tokenizer_folder.glob("*.*"))]
        return cache_name(sources, [picked, self._limit, job.template, job.added_tokens])
