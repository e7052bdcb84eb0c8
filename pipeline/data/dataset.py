"""What a data file holds, and its rows for one kind of stage. Starts fast: imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from onecard.pipeline.data.files import Record, layout_advice, quoted, read_records, shorten
from onecard.pipeline.data.formats import CONVERTERS, Fields, Unusable, flatten, parse_mapping
from onecard.pipeline.data.rows import Pair, Row
from onecard.pipeline.errors import JobError
from onecard.pipeline.protocol import DataFile, DatasetReport, Skipped, SkippedRow
from onecard.pipeline.spec import DataKind

PREVIEW_ROWS = 3
PREVIEW_CHARACTERS = 200
LISTED_SKIPS = 100

_RICHEST_FIRST: tuple[DataKind, ...] = ("preference", "sft", "prompts")
_ROW_NAMES: dict[DataKind, str] = {"sft": "conversation", "preference": "preference pair", "prompts": "prompt"}


def describe(file: DataFile) -> DatasetReport:
    """The kinds that the file serves. The counts and the preview are those of the richest one."""
    tallies = {kind: _Tally() for kind in CONVERTERS}
    with _naming(file):
        for outcomes in _convert(file, list(tallies)):
            for tally, outcome in zip(tallies.values(), outcomes, strict=True):
                tally.add(outcome)
        kinds = [kind for kind, tally in tallies.items() if tally.rows]
        if not kinds:
            raise tallies["prompts"].refusal(file, "row")
    richest = tallies[min(kinds, key=_RICHEST_FIRST.index)]
    return DatasetReport(
        kinds=kinds,
        rows=richest.rows,
        skipped=Skipped(count=richest.skipped, reasons=richest.first_skips),
        preview=[_preview(row) for row in richest.first_rows],
    )


def read_rows(file: DataFile, kind: DataKind) -> Iterator[Row | SkippedRow]:
    """Each row in order, or the reason that it was skipped. If all were skipped, raises `JobError` after the last."""
    tally = _Tally()
    with _naming(file):
        for (outcome,) in _convert(file, [kind]):
            tally.add(outcome)
            yield outcome
        if not tally.rows:
            raise tally.refusal(file, _ROW_NAMES[kind])


@dataclass
class _Tally:
    rows: int = 0
    skipped: int = 0
    first_rows: list[Row] = field(default_factory=list)
    first_skips: list[SkippedRow] = field(default_factory=list)

    def add(self, outcome: Row | SkippedRow) -> None:
        if isinstance(outcome, SkippedRow):
            self.skipped += 1
            if self.skipped <= LISTED_SKIPS:
                self.first_skips.append(outcome)
        else:
            self.rows += 1
            if self.rows <= PREVIEW_ROWS:
                self.first_rows.append(outcome)

    def refusal(self, file: DataFile, wanted: str) -> JobError:
        if not self.first_skips:
            return JobError(f"It has no rows. {layout_advice(file)}")
        first = self.first_skips[0]
        return JobError(f"It has no usable {wanted}. Line {first.line}: {first.reason} {layout_advice(file)}")


@contextmanager
def _naming(file: DataFile) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        raise JobError(f"{file.name}: {error}") from error


def _convert(file: DataFile, kinds: list[DataKind]) -> Iterator[list[Row | SkippedRow]]:
    """For each record, what it gives as each of the kinds."""
    mapping = parse_mapping(file.columns)
    unseen = set(mapping.values()) - {""}
    first: Record | None = None
    for record in read_records(file):
        if isinstance(record, SkippedRow):
            yield [record for _ in kinds]
            continue
        first = first or record
        unseen -= record.cells.keys()
        yield [_row(record, mapping, kind) for kind in kinds]
    # JSON rows may leave out empty cells, so only the end of the file shows that a name is misspelt.
    if first and unseen:
        raise JobError(
            f"Its columns mapping names {quoted(sorted(unseen))}, which no row has. Choose from {quoted(first.cells)}."
        )


def _row(record: Record, mapping: dict[str, str], kind: DataKind) -> Row | SkippedRow:
    try:
        return CONVERTERS[kind](Fields(flatten(record.cells), mapping))
    except Unusable as reason:
        return record.skip(str(reason))


def _preview(row: Row) -> dict[str, object]:
    def short(text: str) -> str:
        return shorten(text, PREVIEW_CHARACTERS)

    messages = row.prompt if isinstance(row, Pair) else row.messages
    turns = [{"role": turn.role, "content": short(turn.content)} for turn in messages]
    if isinstance(row, Pair):
        return {"prompt": turns, "chosen": short(row.chosen), "rejected": short(row.rejected)}
    return {"messages": turns}
