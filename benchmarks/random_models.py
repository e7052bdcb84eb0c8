"""Models of a real shape with random weights: speed and memory do not depend on what the weights are."""

import math
import random
import string
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)
from transformers.utils import logging

SPECIAL = ["<unk>", "<s>", "</s>", "<pad>"]
TERSE_TOKENS = 32


def _shape(family: str, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict:
    return {
        "model_type": family,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


SHAPES = {
    "tiny": _shape("qwen2", 64, 128, 2, 4, 4, 2000),
    "small": _shape("llama", 384, 1024, 8, 6, 6, 4096),
    "small-terse": _shape("llama", 384, 1024, 8, 6, 6, 4096),
    "vicuna-7b": _shape("llama", 4096, 11008, 32, 32, 32, 32000),
    "llama-1b": _shape("llama", 2048, 5632, 22, 32, 4, 32000),
    "qwen2.5-1.5b": _shape("qwen2", 1536, 8960, 28, 12, 2, 151936) | {"tie_word_embeddings": True},
    "phi-3-mini": _shape("phi3", 3072, 8192, 32, 32, 32, 32064),
    "llama-2-13b": _shape("llama", 5120, 13824, 40, 40, 40, 32000),
    "llama-3.1-8b": _shape("llama", 4096, 14336, 32, 32, 8, 128256),
    "mistral-7b": _shape("mistral", 4096, 14336, 32, 32, 8, 32000),
    "llama-3.2-3b": _shape("llama", 3072, 8192, 28, 24, 8, 128256) | {"tie_word_embeddings": True},
    "qwen3-4b": _shape("qwen3", 2560, 9728, 36, 32, 8, 151936) | {"head_dim": 128, "tie_word_embeddings": True},
    "gemma-2b": _shape("gemma", 2048, 16384, 18, 8, 1, 256000) | {"head_dim": 256},
    "pythia-2.8b": _shape("gpt_neox", 2560, 10240, 32, 32, 32, 50304),
    "qwen2.5-7b": _shape("qwen2", 3584, 18944, 28, 28, 4, 152064),
}


def words(rng: random.Random, count: int) -> str:
    """Text of exactly `count` tokens: the tokenizer has one for each byte."""
    return "".join(rng.choices(string.ascii_letters + string.digits, k=count))


def build_apart(models: list[tuple[str, Path, bool]]) -> None:
    """Each shape, folder and whether it is a classifier, in a process whose CUDA context ends before anything runs."""
    with ProcessPoolExecutor(2, get_context("spawn")) as builders:
        for future in [builders.submit(build, *model) for model in models]:
            future.result()


def build(shape: str, folder: Path, classifier: bool = False) -> None:
    if (folder / "tokenizer.json").exists():
        return
    config = _config(shape)
    torch.manual_seed(0)
    logging.disable_progress_bar()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        auto_class = AutoModelForSequenceClassification if classifier else AutoModelForCausalLM
        model = auto_class.from_config(config, dtype=torch.bfloat16)
        if shape.endswith("terse"):
            _end_early(model)
        model.save_pretrained(folder, max_shard_size="2GB")
    torch.cuda.empty_cache()
    _save_tokenizer(folder)


@torch.no_grad()
def _end_early(model) -> None:
    """Any token is the last with about one chance in TERSE_TOKENS, so replies have very uneven lengths."""
    model.get_input_embeddings().weight[:, 0] = 5  # Every state then points much the same way.
    usual = model.base_model(torch.randint(4, 260, (1, 64)))[0][0].mean(0)
    model.lm_head.weight[:, 0] = 0
    model.lm_head.weight[2] = usual / usual.square().sum() * math.log(model.config.vocab_size / TERSE_TOKENS)


def describe(shape: str, folder: Path, classifier: bool = False) -> None:
    """All but the weights."""
    config = _config(shape)
    config.architectures = ["ForSequenceClassification" if classifier else "ForCausalLM"]
    config.save_pretrained(folder)
    _save_tokenizer(folder)


def _config(shape: str) -> PreTrainedConfig:
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 3}
    return AutoConfig.for_model(**SHAPES[shape], **tokens, max_position_embeddings=4096, num_labels=1, dtype="bfloat16")


def _save_tokenizer(folder: Path) -> None:
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    named = dict(zip(("unk_token", "bos_token", "eos_token", "pad_token"), SPECIAL, strict=True))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(folder)
