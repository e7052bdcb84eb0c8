"""A stage's folder on its way to a node and back, with the worker dying at each step of that."""

import errno
import os
from contextlib import suppress
from itertools import count

import pytest

from onecard.pipeline.kept import ABOUT, Kept
from onecard.pipeline.protocol import Result, StageFolder
from onecard.worker.handing_over import hand_over, take_back
from onecard.worker.runner import collect
from tests.service.seven_b import queue

ABOUT_FOUR = Kept(step=4, metrics={}).model_dump_json()
SAVED = {
    "order.json": "{}",
    "events.jsonl": "events",
    "log.txt": "log",
    "finish": "9",
    "checkpoints/00000004-abc.pt": "four",
    **{f"{shelf}/00000004/{ABOUT}": ABOUT_FOUR for shelf in ("kept", "lent")},
    **{f"{shelf}/00000004/adapter/weights": "weights" for shelf in ("kept", "lent")},
}


class Death(BaseException):
    pass


def fill(folder, files):
    for name, content in files.items():
        (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
        (folder.path / name).write_text(content)
    return folder


def content(folder):
    return {str(file.relative_to(folder.path)): file.read_text() for file in folder.path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("ended", [False, True])
def test_a_death_at_any_step_loses_nothing(tmp_path, monkeypatch, ended):
    for last in count():
        folder, steps = fill(StageFolder(tmp_path / str(last) / "1-sft"), SAVED), count()

        def mortal(call, last=last, steps=steps):
            def step(*given, **named):
                if next(steps) >= last:
                    raise Death
                return call(*given, **named)

            return step

        with monkeypatch.context() as patch, suppress(Death):
            for name in ("rename", "symlink", "link", "unlink", "mkdir", "rmdir"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            hand_over(folder)
            take_back(folder, ended=ended)
        take_back(folder)
        assert (content(folder), list(folder.path.parent.iterdir())) == (SAVED, [folder.path])
        if next(steps) <= last:
            break
    assert last > 5


@pytest.mark.parametrize("last", range(5))
def test_a_disk_that_fills_on_the_way_loses_nothing(store, monkeypatch, last):
    """The worker lives on, so no fence comes before the next try."""
    job, steps = queue(store), count()
    folder = fill(store.home.stage(job.id, job.stages[0].name), SAVED)

    def failing(call):
        def step(*given, **named):
            if next(steps) == last:
                raise OSError(errno.ENOSPC, "No space left on device")
            return call(*given, **named)

        return step

    for name in ("rename", "symlink"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    with pytest.raises(OSError, match="No space"):
        hand_over(folder)
        take_back(folder, ended=True)
    collect(store, job, job.stages[0])
    assert content(hand_over(fill(folder, {"order.json": "{}"}))) == SAVED


def test_an_attempt_that_is_given_up_keeps_its_output_only_with_a_result(tmp_path):
    folder = fill(StageFolder(tmp_path / "1-sft"), SAVED)
    fill(hand_over(folder), {"adapter/weights": "unannounced", "checkpoint.partial": "half"})
    take_back(folder)
    assert content(folder) == SAVED

    finished = {"adapter/weights": "whole", "result.json": Result(metrics={}, artifacts=[]).model_dump_json()}
    fill(hand_over(folder), finished)
    take_back(folder)
    assert content(folder) == SAVED | finished
