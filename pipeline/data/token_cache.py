"""Tokens kept on disk. A large dataset takes minutes to tokenise, which a job would pay at each of its turns."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4
from zipfile import BadZipFile

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from onecard.pipeline.checks import SkippedRow
from onecard.pipeline.data.examples import Example, Examples
from onecard.pipeline.data.rows import Row
from onecard.pipeline.data.tokens import Tokens
from onecard.pipeline.inputs import file_version
from onecard.pipeline.protocol import publish

FEWEST_TOKENS = 200_000
"""Fewer take a second or two."""
Rows = Sequence[Row | SkippedRow]


def cache_name(files: Iterable[Path], settings: object) -> str:
    """From all that the tokens depend on."""
    states = [(str(file), *file_version(file)) for file in files]
    code = [version(name) for name in ("onecard", "transformers", "tokenizers")]
    return hashlib.sha256(json.dumps([states, settings, code]).encode()).hexdigest()[:32] + ".npz"


def tokenize_once(rows: Rows, tokenize: Callable[[Rows], Examples], file: Path) -> Examples:
    # A zip file has checksums, so a damaged one is simply made again.
    with suppress(FileNotFoundError, BadZipFile), file.open("rb") as content, NpzFile(content) as saved:
        return _restored(dict(saved), rows)
    examples = tokenize(rows)
    if sum(len(row.ids) for example in examples.kept for row in example.rows) >= FEWEST_TOKENS:
        _save(examples, rows, file)
    return examples


def _save(examples: Examples, rows: Rows, file: Path) -> None:
    places = {id(row): place for place, row in enumerate(rows)}
    tokens = [row for example in examples.kept for row in example.rows]
    file.parent.mkdir(exist_ok=True)
    draft = file.with_name(f"{uuid4().hex}.npz")
    try:
        np.savez(
            draft,
            examples=np.array([(places[id(each.source)], len(each.rows), each.cut) for each in examples.kept]),
            sizes=np.array([(len(row.ids), len(row.read)) for row in tokens]),
            ids=np.concatenate([row.ids for row in tokens]),
            read=np.concatenate([row.read for row in tokens], dtype=np.int32),
            losses=json.dumps([examples.skipped, examples.split]),
        )
        publish(draft, file)
    finally:
        draft.unlink(missing_ok=True)


def _restored(saved: dict[str, NDArray[Any]], rows: Sequence[Any]) -> Examples:
    ids, read = map(_pieces, (saved["ids"], saved["read"].astype(np.int64)), saved["sizes"].T)
    tokens = map(Tokens, ids, read)
    kept = [Example(rows[row], tuple(islice(tokens, count)), bool(cut)) for row, count, cut in saved["examples"]]
    skipped, split = json.loads(str(saved["losses"]))
    return Examples(kept, Counter(skipped), len(rows), split)


def _pieces(joined: NDArray[Any], sizes: NDArray[Any]) -> Iterator[NDArray[Any]]:
    return iter(np.split(joined, sizes.cumsum()[:-1]))
