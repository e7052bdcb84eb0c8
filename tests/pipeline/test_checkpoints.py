"""Checkpoints that are damaged, from another version, or written to a full disk."""

import os
from contextlib import suppress

import pytest
import torch

from onecard.pipeline.errors import JobError
from onecard.pipeline.full_disk import is_disk_full
from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.protocol import StageFolder
from onecard.pipeline.stopping import Stop, Stopped
from onecard.pipeline.train import checkpoints
from onecard.pipeline.train.checkpoints import Checkpoint, load_checkpoint

PLAN = Plan(packed=True, tokens_per_pass=8, cells_per_pass=8, logit_rows=8)


def save(folder, step):
    state = {"tensors": [torch.full((9999,), step)]}
    Checkpoint(step=step, state=state, metrics={}, plan=PLAN, threads=1).save(folder)


@pytest.fixture
def folder(tmp_path):
    folder = StageFolder(tmp_path)
    folder.events.touch()
    for step in (8, 9, 10):
        save(folder, step)
    return folder


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda file: os.truncate(file, 999), lambda file: os.truncate(file, 0)])
def test_two_are_kept_and_a_damaged_one_gives_way_to_the_one_before(folder, damage):
    assert load_checkpoint(folder).step == 10
    damage(folder.checkpoint_files()[0])
    assert load_checkpoint(folder).state["tensors"][0].unique().tolist() == [9]
    damage(folder.checkpoint_files()[0])
    assert load_checkpoint(folder) is None
    assert [note.message.split()[4] for note in folder.read_events()[0][3:]] == ["10", "9"]


def test_one_of_another_format_is_refused_and_kept(folder, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoints, "VERSION", 99)
        save(folder, 11)
    with pytest.raises(JobError, match="format 99"):
        load_checkpoint(folder)
    assert len(folder.checkpoint_files()) == 2


def test_a_full_disk_is_known_for_what_it_is_and_costs_no_saved_one(folder):
    before = folder.checkpoint_files()
    (folder.path / "checkpoint.partial").symlink_to("/dev/full")
    with pytest.raises((OSError, RuntimeError)) as raised:
        save(folder, 11)
    assert is_disk_full(raised.value)
    assert (folder.checkpoint_files(), load_checkpoint(folder).step) == (before, 10)


def test_sigterm_ends_a_stage_at_once_unless_it_is_training(monkeypatch):
    exits, stop = [], Stop()
    monkeypatch.setattr(os, "_exit", exits.append)
    with suppress(Stopped), stop.deferred():
        stop.handle_signal()
    assert (exits, stop.is_set()) == ([], True)
    stop.handle_signal()
    assert exits == [75]
