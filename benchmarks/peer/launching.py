"""Hands a stage to TRL: the same rows, settings and allocator options, and the largest pass that fits."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks.harness import Measured, StageFailed, measure
from onecard.pipeline.data.chat import Chat
from onecard.pipeline.data.rows import Conversation, Message, Pair, Row
from onecard.pipeline.preparation import prepare
from onecard.pipeline.protocol import StageFolder
from onecard.pipeline.run_stage import ENVIRONMENT
from onecard.pipeline.spec import Job

LAST_WITH_PPO = "1.12.0"


def peer_name(job: Job) -> str:
    return f"TRL {LAST_WITH_PPO if _has_ppo(job) else version('trl')}"


def _has_ppo(job: Job) -> bool:
    return any(stage.kind == "ppo" for stage in job.stages)


def measure_peer(folder: StageFolder, *, snapshots: bool = False) -> Measured:
    order = folder.read_order()
    stage = order.job.stages[order.index]
    prepared = prepare(order, stage)
    parts = {"train": prepared.train, "held_out": prepared.held_out}
    rows = {name: [_as_text(each.source, prepared.chat) for each in part] for name, part in parts.items()}
    (folder.path / "rows.json").write_text(json.dumps(rows | {"steps": prepared.planner.work.steps}))
    path = [str(_older_trl()), *sys.path] if _has_ppo(order.job) else sys.path
    size = stage.batch_size
    while True:
        command = ["benchmarks.peer.trainers", f"--rows-a-pass={size}", *["--snapshots"] * snapshots]
        try:
            return measure(folder, command, ENVIRONMENT | os.environ | {"PYTHONPATH": os.pathsep.join(path)})
        except StageFailed as failure:
            if size % 2 or not failure.out_of_memory:
                raise
            size //= 2


def _as_text(row: Row, chat: Chat) -> dict[str, str]:
    """Without the end token, which TRL adds."""
    asked = (
        row.prompt if isinstance(row, Pair) else row.messages[:-1] if isinstance(row, Conversation) else row.messages
    )
    replies = {"completion": row.messages[-1].content} if isinstance(row, Conversation) else {}
    replies |= {"chosen": row.chosen, "rejected": row.rejected} if isinstance(row, Pair) else {}
    prompt = chat.render(asked)
    whole = {name: chat.render((*asked, Message("assistant", text))) for name, text in replies.items()}
    ending = chat.tokenizer.eos_token
    return {"prompt": prompt} | {name: text.removeprefix(prompt).removesuffix(ending) for name, text in whole.items()}


def _older_trl() -> Path:
    folder = user_cache_path("onecard-benchmarks") / f"trl-{LAST_WITH_PPO}"
    if not folder.exists():
        install = ["install", "--quiet", "--no-deps", "--target", str(folder), f"trl=={LAST_WITH_PPO}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder
