"""Naming an earlier job's checkpoint, and what keeps it on the disk for the job that has."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from onecard.pipeline.errors import JobError
from onecard.pipeline.kept import ABOUT, Kept
from onecard.pipeline.protocol import Result, StageFolder
from onecard.server import earlier
from onecard.store import lending
from onecard.store.backup import back_up
from onecard.store.disk import size_of
from onecard.store.errors import Conflict
from onecard.store.home import Home
from tests.service.in_process import api
from tests.service.test_disk import upload
from tests.service.test_sources import MODEL, REWARD, SFT, Desk, write


@pytest.fixture
def desk(store, tmp_path):
    write(tmp_path / "models" / "base", MODEL)
    return Desk(store, tmp_path / "models")


def keep(folder, step, merit=None):
    """As a running stage does."""
    draft = write(folder.path / "kept.partial" / "adapter", {"weights": f"of step {step}"}).parent
    (draft / ABOUT).write_text(Kept(step=step, metrics={"loss": 1}, merit=merit).model_dump_json())
    folder.checkpoints.mkdir(exist_ok=True)
    folder.keep(draft, step)


@pytest.fixture
def running(desk):
    job = desk.run("base", SFT, REWARD, SFT, done=0)
    folder = desk.store.home.stage(job.id, "1-sft")
    for step, merit in {1: 0.1, 2: 0.9, 3: 0.2, 4: None, 5: 0.3}.items():
        keep(folder, step, merit)
    return job, folder


def merging(job, checkpoint, **more):
    return {"kind": "merge", "policy": {"job": job.id, "checkpoint": checkpoint, **more}}


def taken(desk, job, checkpoint, **more):
    (folder,) = (
        path for name, path in desk.locate("base", merging(job, checkpoint, **more)).models.items() if ":" in name
    )
    return Path(folder)


def listed(store, job, **query):
    rows = api(store).get(f"/v1/jobs/{job.id}/checkpoints", params=query).json()["data"]
    return [(row["step"], "best" * row["best"] + "newest" * row["newest"]) for row in rows]


def test_each_name_leads_to_its_step_while_the_stage_runs_and_after(desk, store, running):
    job, folder = running
    assert listed(store, job) == [(2, "best"), (4, ""), (5, "newest")]
    assert listed(store, job, after="01-00000002", limit=1) == [(4, "")]
    for name, step in {"best": 2, "newest": 5, "4": 4}.items():
        assert (taken(desk, job, name) / "weights").read_text() == f"of step {step}"
    refusals = [
        (3, {}, "has no checkpoint 3. It has these steps: 2, 4, 5"),
        ("best", {"stage": 3}, "3-sft of .* has kept no checkpoint"),
        ("best", {"stage": 2}, "Stage 2 of .* makes no policy"),
        (None, {}, "add 'checkpoint: newest'"),
        *((bad, {}, "give 'best', 'newest' or the number of a step") for bad in ("last", 0, True, 1.5, [1], "../1")),
    ]
    for name, more, words in refusals:
        with pytest.raises(JobError, match=words):
            taken(desk, job, name, **more)

    (folder.path / "adapter").mkdir()
    folder.write_result(result := Result(metrics={"best_step": 2}, artifacts=[]))
    folder.tidy()
    last = store.jobs.finish_stage(job.id, 0, result).stages[0].steps
    assert [kept.step for kept in folder.kept.read().values()] == [2]
    assert listed(store, job) == [(2, "best"), (4, ""), (5, ""), (last, "newest")]
    assert (
        taken(desk, job, "newest")
        == taken(desk, job, last)
        == taken(desk, job, None, stage=1)
        == folder.path / "adapter"
    )
    assert (taken(desk, job, "best") / "weights").read_text() == "of step 2"


def test_neither_pruning_nor_a_deletion_takes_it_from_the_job_that_uses_it(desk, store, running, monkeypatch, tmp_path):
    job, folder = running
    size, user = size_of(folder.path), desk.run("base", merging(job, "newest"), done=0)
    used, only_planned = Path(user.inputs.models[f"{job.id}:policy:newest"]), taken(desk, job, 4)
    assert size_of(folder.path) == size
    monkeypatch.setattr(lending, "GRACE_SECONDS", -60)
    for step in (6, 7):
        keep(folder, step)
    assert taken(desk, job, "newest").exists()
    assert ((used / "weights").read_text(), only_planned.exists()) == ("of step 5", False)

    back_up(store.home, tmp_path / "copy")
    copy = Home(tmp_path / "copy").stage(job.id, "1-sft")
    assert (copy.kept.best().step, (copy.path / used.relative_to(folder.path) / "weights").exists()) == (2, True)

    store.jobs.apply(job.id, "fail", error="It broke.")
    with pytest.raises(Conflict, match=f"needed by {user.id}"):
        store.disk.delete_job(job.id)
    store.jobs.finish_stage(user.id, 0, Result(metrics={}, artifacts=[]))
    taken(desk, job, "best")
    assert not used.exists()
    store.disk.delete_job(job.id)


def test_jobs_and_datasets_can_be_on_another_file_system(desk, store):
    """As when a cluster's nodes and its server all mount them."""
    with TemporaryDirectory(dir="/dev/shm") as shared:
        for folder in (store.home.jobs, store.home.datasets):
            folder.symlink_to(shutil.move(folder, shared))
        dataset, _ = upload(store)
        assert [(file.name, file.stat().st_size) for file in store.home.datasets.iterdir()] == [(dataset, 300)]
        assert store.disk.free_bytes() == pytest.approx(shutil.disk_usage(shared).free, rel=0.05)

        job = desk.run("base", SFT, done=0)
        keep(store.home.stage(job.id, "1-sft"), 1)
        assert (taken(desk, job, 1) / "weights").read_text() == "of step 1"
        store.jobs.apply(job.id, "fail", error="It broke.")
        store.disk.delete_job(job.id)
        assert list(store.home.jobs.rglob("*")) == [store.home.in_transit]


def test_one_that_is_pruned_as_it_is_taken_gives_way_to_the_next(desk, running, monkeypatch):
    job, folder = running
    later = [7, 6]

    def lend(*given):
        while later:
            keep(folder, later.pop())
        return lending.lend(*given)

    monkeypatch.setattr(earlier, "lend", lend)
    assert (taken(desk, job, "newest") / "weights").read_text() == "of step 7"
    assert len(folder.lent.read()) == 1


def test_one_that_a_backup_caught_half_pruned_does_not_count(running, tmp_path):
    _, folder = running
    files, copy = folder.saved_files(), StageFolder(tmp_path / "copy")
    for file in files[:-1]:
        (copy.path / file.relative_to(folder.path)).parent.mkdir(parents=True, exist_ok=True)
        (copy.path / file.relative_to(folder.path)).write_bytes(file.read_bytes())
    assert [kept.step for kept in copy.kept.read().values()] == [5, 4]
