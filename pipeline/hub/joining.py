"""The shards of a split as one file, with the same rows in the same order."""

import gzip
import lzma
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from pyarrow import ArrowException, unify_schemas
from pyarrow.parquet import ParquetWriter, read_schema

from onecard.pipeline.data.files import records
from onecard.pipeline.data.files.parquet import read_batches
from onecard.pipeline.errors import JobError
from onecard.pipeline.hub.messages import Joined, JoinFiles

BATCH_ROWS = 1024
_OPENERS: dict[str, Callable[..., Any]] = {"gz": gzip.open, "xz": lzma.open, "": open}


def join_files(request: JoinFiles) -> Joined:
    kind, _, packing = request.ending.removeprefix(".").partition(".")
    try:
        if kind == "parquet":
            _join_parquet(request.paths, request.target)
        else:
            shards = _unpacked(request.paths, packing)
            with request.target.open("wb") as target:
                target.writelines({"json": _json, "csv": _tables, "tsv": _tables}.get(kind, _lines)(shards))
    except (ArrowException, OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise JobError(f"The files of this split cannot be joined: {error}. Upload them one by one.") from None
    return Joined(ending=f".{kind}")


def _join_parquet(paths: list[Path], target: Path) -> None:
    schema = unify_schemas(list(map(read_schema, paths)), promote_options="permissive")
    with ParquetWriter(target, schema) as writer:
        for batch in read_batches(paths, BATCH_ROWS):
            writer.write_batch(batch.cast(schema))


def _unpacked(paths: list[Path], packing: str) -> Iterator[bytes]:
    size = 0
    for path in paths:
        with _OPENERS[packing](path, "rb") as file:
            content = file.read(records.MAX_FILE_BYTES - size + 1)
        records.check_size(size := size + len(content))
        if content := content.removeprefix(BOM_UTF8):
            yield content


def _lines(shards: Iterator[bytes]) -> Iterator[bytes]:
    for shard in shards:
        yield from (shard, b"" if shard.endswith(b"\n") else b"\n")


def _tables(shards: Iterator[bytes]) -> Iterator[bytes]:
    first = None
    for shard in shards:
        header, _, rows = shard.partition(b"\n")
        if first not in (None, header.strip()):
            raise ValueError("their headers differ")
        yield from _lines(filter(None, [rows if first else shard]))
        first = header.strip()


def _json(shards: Iterator[bytes]) -> Iterator[bytes]:
    """A file of this name holds lines, or one array."""
    first = next(shards, b"")
    if not first.lstrip().startswith(b"["):
        yield from _lines(chain([first], shards))
        return
    yield b"["
    comma = b""
    for array in map(bytes.strip, chain([first], shards)):
        if not (array.startswith(b"[") and array.endswith(b"]")):
            raise ValueError("only some of them are arrays")
        if items := array[1:-1].strip():
            yield from (comma, items)
            comma = b",\n"
    yield b"]"
