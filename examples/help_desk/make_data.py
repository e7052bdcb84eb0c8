"""Writes the help desk's three data files beside this one, from model-written phrases."""

import json
import random
from pathlib import Path

THINGS = ["printer", "laptop", "kettle", "phone", "bicycle", "camera", "radio", "heater", "watch", "fridge", "router"]
TROUBLES = [
    "My {} will not turn on.",
    "My {} makes a strange noise.",
    "The {} arrived broken.",
    "I cannot set up my {}.",
    "My {} stopped working today.",
    "Where is the {} that I ordered?",
]
KIND = (
    ["I am so sorry about your {}.", "Thank you for telling us about the {}.", "What bad luck with your {}!",
     "I understand, and your {} matters to us.", "Good question about your {}!", "Do not worry about the {}."],
    ["We will gladly replace it.", "I will help you right away.", "Let us fix it together.",
     "We will sort it out for free.", "I am happy to look into it.", "We will make it right today."],
)  # fmt: skip
RUDE = (
    ["Nobody cares about your {}.", "Stop whining about the {}.", "You probably broke the {} yourself.",
     "Your {} is not my problem.", "Ugh, another stupid {}.", "Only a fool buys that {}."],
    ["Go away.", "Read the manual and leave me alone.", "Do not write again.",
     "Deal with it yourself.", "You are wasting my time.", "Bother someone else."],
)  # fmt: skip


def main() -> None:
    rng = random.Random(0)

    def case() -> dict[str, str]:
        thing = rng.choice(THINGS)
        kind, rude = (" ".join(map(rng.choice, phrases)).format(thing) for phrases in (KIND, RUDE))
        return {"prompt": rng.choice(TROUBLES).format(thing), "chosen": kind, "rejected": rude}

    def transcript() -> dict[str, str]:
        both = case()
        return {"prompt": both["prompt"], "completion": both[rng.choice(["chosen", "rejected"])]}

    files = {
        "transcripts.jsonl": [transcript() for _ in range(480)],
        "comparisons.jsonl": [case() for _ in range(240)],
        "prompts.jsonl": [{"prompt": trouble.format(thing)} for thing in THINGS for trouble in TROUBLES],
    }
    for name, rows in files.items():
        Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
