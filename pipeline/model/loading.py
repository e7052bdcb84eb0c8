"""Models and tokenizers from transformers: never with remote code, and never with weights silently left random."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME, logging
from transformers.utils.hub import has_file

from onecard.pipeline.errors import JobError

WEIGHT_FILES = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME


@contextmanager
def explained(location: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise JobError(f"Cannot load the model {location}: {shorten(str(error), 400)}") from error


def load_config(location: str) -> PreTrainedConfig:
    with explained(location):
        return cast(PreTrainedConfig, AutoConfig.from_pretrained(location, trust_remote_code=False))


def load_tokenizer(location: str) -> PreTrainedTokenizerBase:
    with explained(location):
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    # Without its files, transformers builds an empty tokenizer and says nothing.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise JobError(f"The model {location} has no tokenizer. Save one into its folder.")
    return cast(PreTrainedTokenizerBase, tokenizer)


def require_weights(location: str) -> None:
    """Without downloading them."""
    with explained(location):
        found = any(has_file(location, name) for name in WEIGHT_FILES)
        for file in Path(location).glob("model*.safetensors"):
            safe_open(file, "pt")  # Its header tells a file that was cut short.
    if not found:
        raise JobError(
            f"The model {location} has no weights that transformers reads: none of {', '.join(WEIGHT_FILES)}."
        )


def load_stock(auto_class: Any, location: str, *, fresh: tuple[str, ...] = (), **options: Any) -> PreTrainedModel:
    """On the host, mapped from its files, frozen and with dropout off. `fresh` names weights that it may lack."""
    logging.set_verbosity_error()  # Its report of missing weights reads as if a fresh head had been lost.
    with explained(location):
        model, found = auto_class.from_pretrained(
            location, dtype="auto", trust_remote_code=False, output_loading_info=True, **options
        )
    if missing := sorted(set(found["missing_keys"]) - set(fresh)):
        raise JobError(f"The model {location} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return cast(PreTrainedModel, model.eval().requires_grad_(False))


def skeleton(auto_class: Any, config: PreTrainedConfig) -> PreTrainedModel:
    """The modules without their weights."""
    with explained(str(config.name_or_path)), torch.device("meta"):
        return cast(PreTrainedModel, auto_class.from_config(config, trust_remote_code=False))
