"""Judges a model trained on the reviews data: `python -m benchmarks.judge MODEL REFERENCE PROMPTS.jsonl`.

Only stock transformers and peft touch the models, and the judge is a classifier that training never saw.
"""

import argparse
import json
from collections import Counter
from functools import cache
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, pipeline

from onecard.pipeline.record import Record

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEW_TOKENS = 32


class Verdict(Record):
    positive: float
    kl: float
    """Nats a reply, from both models' whole distributions along the sampled replies."""
    replies: list[str]

    def __str__(self) -> str:
        distinct = len(set(self.replies)) / len(self.replies)
        return f"{self.positive:.1%} judged positive, KL {self.kl:.2f}, {distinct:.0%} distinct"


@cache
def _classifier():
    return pipeline("text-classification", JUDGE, device="cpu")


def share_positive(replies: list[str]) -> float:
    verdicts = _classifier()(sorted(replies, key=len), batch_size=20, truncation=True)
    return sum(verdict["label"] == "POSITIVE" for verdict in verdicts) / len(replies)


def _load(folder: Path):
    if not (config := folder / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained(json.loads(config.read_text())["base_model_name_or_path"])
    return PeftModel.from_pretrained(base, folder).merge_and_unload()


@torch.no_grad()
def _sample(policy, reference, prompt: list[int], count: int, end: int) -> tuple[list[list[int]], float]:
    """Replies at temperature 1, and the sum of their KL. Unlike `generate`, it drops the rows that have ended."""
    caches = {policy: DynamicCache(), reference: DynamicCache()}
    for model, past in caches.items():
        model.base_model(torch.tensor([prompt[:-1]]), past_key_values=past)
        past.batch_repeat_interleave(count)
    replies, rows, tokens, kl = [[] for _ in range(count)], torch.arange(count), torch.full((count, 1), prompt[-1]), 0
    for _ in range(NEW_TOKENS):
        new, old = (model(tokens, past_key_values=past).logits[:, 0].log_softmax(-1) for model, past in caches.items())
        kl += (new.exp() * (new - old)).sum().item()
        tokens = torch.multinomial(new.exp(), 1)
        if not len(going := (tokens[:, 0] != end).nonzero()[:, 0]):
            break
        rows, tokens = rows[going], tokens[going]
        for past in caches.values():
            past.batch_select_indices(going)
        for row, token in zip(rows.tolist(), tokens[:, 0].tolist(), strict=True):
            replies[row].append(token)
    return replies, kl


def judge(policy: Path, reference: Path, tokenizer_folder: Path, prompts: Path) -> Verdict:
    tokenizer, models = AutoTokenizer.from_pretrained(tokenizer_folder), (_load(policy), _load(reference))
    torch.manual_seed(0)
    replies, kl = [], 0.0
    for prompt, count in Counter(json.loads(line)["prompt"] for line in prompts.read_text().splitlines()).items():
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True).input_ids
        sampled, summed = _sample(*models, ids, count, tokenizer.eos_token_id)
        replies, kl = replies + tokenizer.batch_decode(sampled), kl + summed
    return Verdict(positive=share_positive(replies), kl=kl / len(replies), replies=replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a merged model's or an adapter's folder")
    parser.add_argument("reference", type=Path, help="the one that it was trained from")
    parser.add_argument("prompts", type=Path)
    arguments = parser.parse_args()
    verdict = judge(arguments.model, arguments.reference, arguments.model, arguments.prompts)
    print(*verdict.replies[::30], verdict, sep="\n")


if __name__ == "__main__":
    main()
