"""`onecard init`: a first job file, whose stages follow from what the data files hold."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

import yaml

from onecard.client.errors import ClientError
from onecard.client.job_file import HubSplit, Source, parse_argument

MODEL = "Qwen/Qwen2.5-7B-Instruct"
RICHEST_FIRST = ("preference", "sft", "prompts")

HEAD = """\
# A line such as `# epochs: 1` shows a default. To change one, remove its `#`.
model: {model}  # A Hub id, or a folder under the server's --models.
# template: auto  # The model's own chat template. Also plain, chatml, vicuna or none.
# lora: {{rank: 16, alpha: 32}}

stages:
"""
STAGES = {
    "sft": """\
  # Learns to write the replies in the data.
  - kind: sft
    data: {data}  # {rows:,} rows
    # epochs: 1  # Or give steps.
    # batch_size: 16
    # learning_rate: 0.0002
    # max_length: 1024  # Tokens of prompt and reply together.
""",
    "reward": """\
  # Learns to score the chosen reply of each pair above the rejected one.
  - kind: reward
    data: {data}  # {rows:,} pairs
    # epochs: 1
    # batch_size: 16
""",
    "ppo": """\
  # Samples replies to the prompts, and moves toward those that score higher.
  - kind: ppo
    data: {data}  # {rows:,} prompts
    # steps: 32  # Each samples batch_size replies. By default one pass over the prompts, and 32 at least.
    # batch_size: 64
    # max_new_tokens: 128  # A reply that is cut off here is penalised.
    # beta: 0.08  # The higher it is, the closer the model stays to how it began.
""",
    "dpo": """\
  # Learns to prefer the chosen reply of each pair to the rejected one.
  - kind: dpo
    data: {data}  # {rows:,} pairs
    # epochs: 1
    # batch_size: 16
    # beta: 0.1  # The higher it is, the closer the model stays to how it began.
""",
    "grpo": """\
  # Samples several replies to each prompt, and moves toward those that score highest.
  - kind: grpo
    data: {data}  # {rows:,} prompts
    # The data has no pairs to train a reward model on, so name a reward. For example:
    # reward: {{model: OpenAssistant/reward-model-deberta-v3-large-v2}}
    # reward: {{function: numeric, args: {{column: answer}}}}
    # max_new_tokens: 128  # A reply that is cut off here is penalised.
""",
    "evaluate": """\
  # Compares replies from before and after, on prompts that were held out.
  - kind: evaluate
""",
    "merge": """\
  # Writes a whole model, which stock transformers loads.
  - kind: merge
""",
}

Count = Callable[[Source | HubSplit | str], Mapping[str, int]]
"""Gives the usable rows of each kind."""


@dataclass(frozen=True)
class Data:
    entry: object
    """As the job file names it."""
    rows: Mapping[str, int]
    """By kind."""

    @property
    def kind(self) -> str:
        """A pair is a conversation too, and both are prompts. It is the richest kind that most of its rows serve."""
        return next(kind for kind in RICHEST_FIRST if 2 * self.rows.get(kind, 0) >= max(self.rows.values()))


@dataclass(frozen=True)
class Starter:
    kinds: list[str]
    text: str

    @property
    def ready(self) -> bool:
        return "grpo" not in self.kinds

    def summary(self, file: Path) -> str:
        lacks = "" if self.ready else "\nIts grpo stage has no reward yet. Choose one in the file."
        return f"Wrote {file}, with the stages {', '.join(self.kinds)}.{lacks}\nNext: onecard plan {quote(str(file))}"


def write_job(file: Path, model: str, arguments: Sequence[str], count: Count) -> Starter:
    if file.exists():
        raise ClientError(f"{file} is there already, and is never overwritten. Choose another --output.")
    sources = dict.fromkeys(map(parse_argument, arguments))
    job = draft_job(model, [Data(_entry(source, file.parent), _counted(source, count)) for source in sources])
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("x", encoding="utf-8") as stream:
        stream.write(job.text)
    return job


def draft_job(model: str, data: Sequence[Data]) -> Starter:
    """With the stages that the dashboard offers for the same files."""
    pairs, replies, prompts = ([one for one in data if one.kind == kind] for kind in RICHEST_FIRST)
    on_pairs, on_prompts = ("reward", "ppo") if pairs and prompts else ("dpo", "grpo")
    training = {kind: own for kind, own in (("sft", replies), (on_pairs, pairs), (on_prompts, prompts)) if own}
    stages = {kind: _reading(kind, own) for kind, own in training.items()}
    if all("prompts" in one.rows for one in prompts or pairs or replies):  # Bare text has none to hold out.
        stages["evaluate"] = STAGES["evaluate"]
    stages["merge"] = STAGES["merge"]
    return Starter(list(stages), HEAD.format(model=_inline(model)) + "\n".join(stages.values()))


def _reading(stage: str, data: Sequence[Data]) -> str:
    entries = [one.entry for one in data]
    rows = sum(one.rows[one.kind] for one in data)
    return STAGES[stage].format(data=_inline(entries if len(entries) > 1 else entries[0]), rows=rows)


def _counted(source: Source | HubSplit | str, count: Count) -> Mapping[str, int]:
    try:
        return count(source)
    except ClientError as error:
        if not (isinstance(source, Source) and "columns mapping" in str(error)):
            raise
        example = _inline({"file": os.path.relpath(source.path), "columns": {"prompt": "COLUMN"}})
        raise ClientError(f"{error}\nHere, a mapping is given like this: onecard init {quote(example)}") from None


def _entry(source: Source | HubSplit | str, folder: Path) -> object:
    if isinstance(source, str):
        return source
    if isinstance(source, HubSplit):
        return source.request if source.columns else dict(source.fields)
    # The system follows a link before a `..`, so the way is worked out between real folders.
    path = Path(os.path.relpath(source.path.parent.resolve(), folder.resolve()), source.path.name).as_posix()
    return {"file": path, "columns": dict(source.columns)} if source.columns else path


def _inline(value: object) -> str:
    """With quotes wherever YAML would read a name as something else."""
    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=math.inf)
    return text.removeprefix("[").removesuffix("]\n")
