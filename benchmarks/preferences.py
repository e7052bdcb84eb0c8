"""A reward model on people's own comparisons, beside TRL's: `python -m benchmarks.preferences TRAIN TEST`.

Then the same job with each pair's labels shuffled, which must stop before PPO. The files are in HH-RLHF's format.
"""

import argparse
import random
import tempfile
from pathlib import Path

from benchmarks.harness import StageFailed, measure, orders, this_card
from benchmarks.peer.launching import measure_peer, peer_name
from benchmarks.reviews_job import fetched
from onecard.pipeline.data.chat import Chat
from onecard.pipeline.data.dataset import read_rows
from onecard.pipeline.data.examples import tokenize
from onecard.pipeline.inputs import DataFile
from onecard.pipeline.model.loading import load_tokenizer


def whole_pairs(file: Path, chat: Chat, max_length: int) -> list[dict]:
    """onecard would cut a longer one, and TRL would drop it."""
    examples = tokenize(read_rows(DataFile(path=file, name=file.name), "preference"), chat, max_length)
    pairs = [example.source for example in examples.kept if not example.cut]

    def turn(role: str, content: str) -> dict:
        return {"role": role, "content": content}

    return [
        {"prompt": [turn(each.role, each.content) for each in pair.prompt]}
        | {"chosen": [turn("assistant", pair.chosen)], "rejected": [turn("assistant", pair.rejected)]}
        for pair in pairs
    ]


def shuffled(pairs: list[dict], rng: random.Random) -> list[dict]:
    sides = ["chosen", "rejected"]
    return [pair | dict(zip(sides, rng.sample([pair[side] for side in sides], 2), strict=True)) for pair in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--max-length", type=int, default=512)
    arguments = parser.parse_args()
    model, card, rng = fetched(arguments.model), this_card(11), random.Random(0)
    chat = Chat(load_tokenizer(Path(model)), "auto")
    train, test = (whole_pairs(file, chat, arguments.max_length) for file in (arguments.train, arguments.test))
    reward = {"kind": "reward", "data": train, "eval_data": test, "max_length": arguments.max_length}
    ppo = {"kind": "ppo", "data": [{"prompt": pair["prompt"]} for pair in test], "steps": 1, "batch_size": 4}

    with tempfile.TemporaryDirectory() as scratch:

        def stages(name: str, *stages: dict):
            return orders({"model": model, "stages": stages}, Path(scratch, name), card)[0]

        ours = measure(stages("onecard", reward)[0])
        print(
            "onecard: {eval_accuracy:.1%} of {eval_pairs:.0f} test pairs right ({eval_accuracy_low:.1%} to "
            "{eval_accuracy_high:.1%}); the longer reply wins {eval_longer_wins:.1%}".format_map(ours.result),
            f"; {len(train)} pairs in {ours.step_seconds():.0f} s",
        )
        theirs = measure_peer(folder := stages("trl", reward)[0])
        name = peer_name(folder.read_order().job)
        print(f"{name}: {theirs.result['eval_accuracy']:.1%}; {theirs.step_seconds():.0f} s")

        folders = stages("shuffled", reward | {"data": shuffled(train, rng), "eval_data": shuffled(test, rng)}, ppo)
        try:
            list(map(measure, folders))
            print("With shuffled labels, the job went on through PPO.")
        except StageFailed:
            print("With shuffled labels:", folders[1].read_events()[0][-1].message)


if __name__ == "__main__":
    main()
