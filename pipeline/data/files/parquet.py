"""Parquet, a few rows at a time. A row's number stands for its line."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from onecard.pipeline.data.cells import named
from onecard.pipeline.data.columns import Names
from onecard.pipeline.data.files import records
from onecard.pipeline.data.files.records import Record, Records, check_length, check_size
from onecard.pipeline.errors import JobError

_BATCH_ROWS = 128


def read_parquet(stream: IO[bytes], names: Names) -> Records:
    from pyarrow import ArrowException

    try:
        line = 1
        for batch in read_batches([stream], _BATCH_ROWS):
            if batch.nbytes > records.MAX_ROW_CHARACTERS:
                for row in range(len(batch)):
                    check_length(batch.slice(row, 1).nbytes, line + row)
            header = batch.schema.names
            for values in zip(*(column.to_pylist(maps_as_pydicts="strict") for column in batch.columns), strict=True):
                yield Record(line, named(list(zip(header, values, strict=True))))
                line += 1
    except (ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise JobError(
            f"It cannot be read as Parquet ({error}). Export it again, or correct the ending of its name."
        ) from error


def read_batches(files: Iterable[IO[bytes] | Path], most_rows: int) -> Iterator[Any]:
    """Of each file in turn, within the limit on a dataset's unpacked size. That holds for each batch too."""
    from pyarrow.parquet import ParquetFile

    size = 0
    # Unless it is given a buffer, pyarrow loads each column of a row group whole.
    for file in (ParquetFile(each, buffer_size=2**20, pre_buffer=False) for each in files):
        groups = [file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)]
        check_size(size + sum(groups))
        # One value could be as large as its row group, and be repeated in every row of a batch.
        rows = min(most_rows, records.MAX_FILE_BYTES // max([1, *groups]))
        for batch in file.iter_batches(rows, use_threads=False):
            check_size(size := size + batch.nbytes)  # The sizes in the footer count a repeated value once.
            yield batch
