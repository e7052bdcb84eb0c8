"""Judges a model trained on the reviews data: `python -m benchmarks.judge MODEL PROMPTS.jsonl`.

Only stock transformers touches the model, and the judge is a classifier that training never saw.
"""

import argparse
import json
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline, set_seed

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def sample_replies(folder: str, prompts: list[str]) -> list[str]:
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, padding=True, return_tensors="pt")
    out = model.generate(**batch, max_new_tokens=32, do_sample=True, temperature=1.0, top_k=0)
    return tokenizer.batch_decode(out[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a merged model's or an adapter's folder")
    parser.add_argument("prompts", type=Path)
    arguments = parser.parse_args()
    set_seed(0)
    prompts = [json.loads(line)["prompt"] for line in arguments.prompts.read_text().splitlines()]
    replies = sample_replies(arguments.model, prompts)
    verdicts = pipeline("text-classification", JUDGE, device="cpu")(replies)
    print(*replies[:8], sep="\n")
    positive = sum(verdict["label"] == "POSITIVE" for verdict in verdicts) / len(replies)
    print(f"{len(replies)} replies: {positive:.1%} judged positive, {len(set(replies)) / len(replies):.1%} distinct")


if __name__ == "__main__":
    main()
