"""What a data file holds, and its rows for one kind of stage. Starts fast: imports no torch."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from onecard.pipeline.checks import DatasetReport, Skipped, SkippedRow
from onecard.pipeline.data.cells import folded, quoted, shorten
from onecard.pipeline.data.columns import Fields, Names, Unusable
from onecard.pipeline.data.files import read_records
from onecard.pipeline.data.files.records import Record
from onecard.pipeline.data.formats import CONVERTERS, Parts, flatten
from onecard.pipeline.data.rows import Pair, Prompt, Row, Text
from onecard.pipeline.errors import JobError
from onecard.pipeline.inputs import DataFile
from onecard.pipeline.spec import DataKind

PREVIEW_ROWS = 3
PREVIEW_TURNS = 20
PREVIEW_CHARACTERS = 200
LISTED_SKIPS = 100

_RICHEST_FIRST: tuple[DataKind, ...] = ("preference", "sft", "prompts")
_ROW_NAMES: dict[DataKind, str] = {"sft": "conversation", "preference": "preference pair", "prompts": "row"}


def describe(file: DataFile) -> DatasetReport:
    """The kinds that the file serves. The headline counts and the preview are of the richest that most rows serve."""
    with _naming(file):
        reading = _Reading(file, _RICHEST_FIRST)
        deque(reading, maxlen=0)
    usable = max(tally.rows for tally in reading.tallies.values())
    # Not simply the largest tally: a flawed pair or conversation is still a prompt, so its flaw would go untold.
    main = next(tally for tally in reading.tallies.values() if 2 * tally.rows >= usable)
    unused = {"unused_columns": quoted(reading.unused)} if reading.unused else {}
    return DatasetReport(
        rows_by_kind={kind: rows for kind in CONVERTERS if (rows := reading.tallies[kind].rows)},
        rows=main.rows,
        skipped=Skipped(count=main.skipped, reasons=main.first_skips),
        preview=[{**_preview(row), **unused} for row in main.first_rows],
    )


def read_rows(file: DataFile, kind: DataKind) -> Iterator[Row | SkippedRow]:
    """Each row in order, or why it was skipped. Some faults show only at the end of the file, so read to the end."""
    with _naming(file):
        reading = _Reading(file, [kind])
        for record, outcome in reading:
            if isinstance(record, SkippedRow):
                yield record
                continue
            try:
                if isinstance(outcome, Prompt):
                    outcome = replace(outcome, columns=reading.names.for_rewards(record.cells))
            except Unusable as reason:
                outcome = reason
            yield record.skip(str(outcome)) if isinstance(outcome, Unusable) else outcome


@contextmanager
def _naming(file: DataFile) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        raise JobError(f"{file.name}: {error}") from error


_Outcome = Row | SkippedRow | Unusable


@dataclass
class _Tally:
    rows: int = 0
    skipped: int = 0
    first_rows: list[Row] = field(default_factory=list)
    first_skips: list[SkippedRow] = field(default_factory=list)
    complaint: str = ""
    """Why the first record is unusable, which says more than a skipped title does."""

    def add(self, record: Record | SkippedRow, outcome: _Outcome) -> None:
        if not isinstance(outcome, SkippedRow | Unusable):
            self.rows += 1
            if self.rows <= PREVIEW_ROWS:
                self.first_rows.append(outcome)
            return
        self.skipped += 1
        if self.skipped <= LISTED_SKIPS:
            self.first_skips.append(record.skip(str(outcome)) if isinstance(record, Record) else record)
        if isinstance(record, Record) and not self.complaint:
            self.complaint = f"Line {record.line}: {record.skip(str(outcome)).reason} {record.hint}".rstrip()


class _Reading:
    """One pass over a file, which tries each record as each of the kinds."""

    def __init__(self, file: DataFile, kinds: Iterable[DataKind]) -> None:
        self.file = file
        self.names = Names(file.columns)
        self.tallies = {kind: _Tally() for kind in kinds}
        self.columns: dict[str, None] = {}
        self.unused: dict[str, None] = {}

    def __iter__(self) -> Iterator[tuple[Record | SkippedRow, _Outcome]]:
        for record in read_records(self.file, self.names):
            parts = self._parts(record) if isinstance(record, Record) else record
            for kind, tally in self.tallies.items():
                outcome = _convert(parts, kind) if isinstance(parts, Parts) else parts
                tally.add(record, outcome)
                yield record, outcome
        self._check_mapping()
        self._check_rows()

    def _parts(self, record: Record) -> Parts | Unusable:
        cells = folded(record.cells)
        self.columns |= dict.fromkeys(cells)
        try:
            fields = Fields(flatten(cells), self.names)
        except Unusable as reason:
            return reason
        self.unused |= dict.fromkeys(fields.unused)
        return Parts(fields)

    def _check_mapping(self) -> None:
        # JSON rows may leave out their empty cells, so only the whole file shows that a name is misspelt.
        absent = [column for column in self.names.mapping.values() if column and column not in self.columns]
        if absent and self.columns:
            raise JobError(f"Its columns mapping names {quoted(absent)}, but its columns are {quoted(self.columns)}.")

    def _check_rows(self) -> None:
        if any(tally.rows for tally in self.tallies.values()):
            return
        kind, tally = list(self.tallies.items())[-1]  # The kind that asks least has the most basic complaint.
        if not tally.skipped:
            raise JobError("It has no rows. Check that it was saved in full.")
        complaint = tally.complaint or f"Line {tally.first_skips[0].line}: {tally.first_skips[0].reason}"
        raise JobError(f"It has no usable {_ROW_NAMES[kind]}. {complaint}")


def _convert(parts: Parts, kind: DataKind) -> Row | Unusable:
    try:
        return CONVERTERS[kind](parts)
    except Unusable as reason:
        return reason.with_traceback(None)


def _preview(row: Row) -> dict[str, object]:
    def short(text: str) -> str:
        return shorten(text, PREVIEW_CHARACTERS)

    if isinstance(row, Text):
        return {"text": short(row.text)}
    messages = row.prompt if isinstance(row, Pair) else row.messages
    turns = [{"role": turn.role, "content": short(turn.content)} for turn in messages[:PREVIEW_TURNS]]
    if isinstance(row, Pair):
        return {"prompt": turns, "chosen": short(row.chosen), "rejected": short(row.rejected)}
    return {"messages": turns}
