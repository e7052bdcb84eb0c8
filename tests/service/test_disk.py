"""Seeing and deleting what is on the disk, backing it up, and a disk that really fills."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from onecard.pipeline.checks import DatasetReport, Skipped
from onecard.pipeline.errors import JobError
from onecard.pipeline.inputs import DataFile, Inputs
from onecard.pipeline.protocol import Artifact, Result
from onecard.store.backup import back_up
from onecard.store.errors import Conflict
from onecard.store.home import Home
from onecard.store.store import Store
from onecard.store.tables import UserRow
from onecard.store.versions import require_same_models
from tests.service.harness import Server, detail, wait_for
from tests.service.seven_b import queue

ADMIN = UserRow(name="admin", admin=True)
OUTPUTS = {"1-sft/adapter/adapter_model.safetensors": 2000, "2-merge/model/model.safetensors": 90_000}


def upload(store, owner=ADMIN):
    file = DataFile(path=store.home.incoming / "upload", name="chats.jsonl")
    file.path.write_bytes(b"x" * 300)
    report = DatasetReport(rows_by_kind={"sft": 1}, rows=1, skipped=Skipped(count=0, reasons=[]), preview=[])
    row = store.datasets.add(owner, file, report)
    return row.id, {row.id: store.datasets.file(row)}


def finished_job(store, **options):
    job = store.jobs.claim(queue(store, **options).id)
    for index, (path, size) in enumerate(OUTPUTS.items()):
        (file := store.home.job(job.id) / path).parent.mkdir(parents=True)
        file.write_bytes(b"w" * size)
        result = Result(metrics={}, artifacts=[Artifact(path=path, bytes=size, sha256="")])
        store.home.stage(job.id, job.stages[index].name).write_result(result)
        store.jobs.finish_stage(job.id, index, result)
    return job


def building_on(store, job, output):
    return {"m": str(store.home.job(job.id) / output)}


def test_people_see_what_they_use_and_delete_what_no_waiting_job_needs(store, tmp_path):
    token = store.users.add("ada")
    data, datasets = upload(store, UserRow(name="ada"))
    done, admins = finished_job(store, owner="ada"), finished_job(store)
    later = queue(store, owner="ada", datasets=datasets, models=building_on(store, done, "2-merge/model"))
    store.jobs.apply(later.id, "pause")
    with Server(tmp_path) as server:
        ada, as_ada = server.http_with(token), {"ONECARD_TOKEN": token}
        usage = json.loads(server.cli("usage", "--json", **as_ada).stdout)
        size = sum(file.stat().st_size for file in store.home.job(done.id).rglob("*.*"))
        assert {each["id"]: (each["bytes"], each["merged_bytes"], each["needed_by"]) for each in usage["data"]} == {
            data: (300, 0, [later.id]),
            done.id: (size, 90_000, [later.id]),
            later.id: (0, 0, [later.id]),
        }
        assert usage["bytes_by_owner"] == {"ada": size + 300}
        assert "ada uses 92." in server.cli("usage").stdout

        assert "belongs to admin" in detail(ada.delete(f"/v1/jobs/{admins.id}"), 403)
        assert "no dataset" in detail(ada.delete(f"/v1/datasets/{upload(store)[0]}"), 404)
        for path in (f"datasets/{data}", f"jobs/{done.id}", f"jobs/{done.id}/merged"):
            assert f"needed by {later.id}" in detail(ada.delete(f"/v1/{path}"), 409)
        assert "Cancel it first" in detail(ada.delete(f"/v1/jobs/{later.id}"), 409)

        ada.post(f"/v1/jobs/{later.id}/cancel")
        assert server.cli("delete", done.id, "--merged", **as_ada).returncode == 0
        assert [artifact["path"] for artifact in server.client.artifacts(done.id)] == list(OUTPUTS)[:1]
        assert [(store.home.job(done.id) / path).exists() for path in OUTPUTS] == [True, False]
        assert "2-merge/model, which has been deleted" in detail(ada.post(f"/v1/jobs/{later.id}/resume"), 409)

        assert server.cli("delete", data, done.id, **as_ada).returncode == 0
        assert "Upload the same file again" in detail(ada.post(f"/v1/jobs/{later.id}/resume"), 409)
        assert [each["id"] for each in ada.get("/v1/usage").json()["data"]] == [later.id]
        assert not any(map(os.path.exists, (store.home.job(done.id), store.home.dataset(data))))
        assert list(store.home.in_transit.iterdir()) == []


def test_of_a_submission_and_a_deletion_at_once_only_one_succeeds(store):
    with ThreadPoolExecutor(2) as pool:
        for round_ in range(12):
            data, datasets = upload(store)
            racers = [lambda d=datasets: queue(store, datasets=d), lambda d=data: store.disk.delete_dataset(d)]
            ends = [pool.submit(racer) for racer in (racers if round_ % 2 else reversed(racers))]
            assert {type(each.exception()) for each in ends} == {Conflict, type(None)}
            assert bool(store.jobs.waiting()) == store.home.dataset(data).exists()
            for job_id in store.jobs.waiting():
                store.jobs.apply(job_id, "cancel")


def test_a_deletion_that_was_cut_short_leaves_nothing_to_resume_and_can_be_repeated(store):
    job = store.jobs.claim(queue(store).id)
    store.jobs.finish_stage(job.id, 0, Result(metrics={}, artifacts=[]))
    store.jobs.apply(job.id, "fail")
    with pytest.raises(Conflict, match="its files have been deleted"):
        store.jobs.apply(job.id, "resume")
    store.disk.delete_job(job.id)
    assert store.disk.belongings(ADMIN) == []


def test_a_job_that_builds_on_another_follows_its_backup_into_a_new_folder(store, tmp_path):
    done = finished_job(store)
    store.home.rewards.mkdir()
    (store.home.rewards / "ours.py").write_text("# Ours")
    models = building_on(store, done, "2-merge/model")
    later = queue(store, inputs=Inputs(datasets=upload(store)[1], models=models, rules=store.home.rewards))
    back_up(store.home, tmp_path / "copy")
    for target, words in ((tmp_path / "copy", "never overwritten"), (store.home.jobs / "copy", "inside the home")):
        with pytest.raises(JobError, match=words):
            back_up(store.home, target)
    shutil.rmtree(store.home.path)

    restored = Store.prepare(Home(tmp_path / "copy"))
    job = restored.jobs.get(later.id)
    assert job.inputs.models == building_on(restored, done, "2-merge/model")
    assert [file.path.read_bytes() for file in job.inputs.datasets.values()] == [b"x" * 300]
    assert (job.inputs.rules / "ours.py").read_text() == "# Ours"
    require_same_models(job.inputs, job.model_versions)
    with pytest.raises(Conflict, match=later.id):
        restored.disk.delete_job(done.id)


class SmallDisk(Server):
    """Its home is a 64 MiB tmpfs, in a mount namespace of its own."""

    def command(self):
        self.home.mkdir()
        mount = 'mount -t tmpfs -o size=64m tmpfs "$ONECARD_HOME" && exec "$@"'
        return ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", *super().command()]

    def seen_from_here(self):
        return Path(f"/proc/{self.process.pid}/root{self.home}")

    def fill(self):
        with suppress(OSError), (self.seen_from_here() / "filler").open("ab", buffering=0) as filler:
            while filler.write(bytes(2**20)):
                pass


def test_a_disk_that_fills_costs_nothing_saved_and_the_job_carries_on_by_itself(tmp_path, project):
    if subprocess.run(f"unshare -rm mount -t tmpfs tmpfs {tmp_path}", shell=True, capture_output=True).returncode:
        pytest.skip("This system lets no user mount a tmpfs.")
    with SmallDisk(tmp_path, "--disk-floor=8MiB", f"--models={project / 'models'}") as server:
        client = server.client
        stage = {"kind": "sft", "data": client.upload(project / "sft.jsonl")["id"], "steps": 10**6, "batch_size": 2}
        job_id = client.submit({"model": "tiny", "stages": [stage | {"checkpoint_every": 5}]})["id"]
        wait_for(lambda: list(client.events(job_id, "checkpoint")))
        training, worker = server.process_of("onecard.pipeline.run_stage"), server.process_of("onecard.worker")
        wait_for(lambda: server.fill() or not training.is_running())
        server.fill()

        for size in (99, 2**21):  # The larger is spooled to the disk as it arrives.
            refused = server.http.post("/v1/datasets", files={"file": ("more.jsonl", b" " * size)})
            assert "disk is full" in detail(refused, 507)
        assert "disk is full" in wait_for(lambda: write_until_refused(server))
        assert client.job(job_id)["status"] in ("running", "queued")

        filler = server.seen_from_here() / "filler"
        os.truncate(filler, filler.stat().st_size - 2**22)
        wait_for(lambda: "disk" in (client.job(job_id)["waiting_for"] or ""))
        saved = list(client.events(job_id, "checkpoint"))[-1]["step"]
        filler.unlink()
        assert wait_for(lambda: list(client.events(job_id, "started"))[1:])[0]["step"] >= saved
        assert (client.job(job_id)["stages"][0]["crashes"], worker.is_running()) == (0, True)


def write_until_refused(server):
    """SQLite may still have room inside its files."""
    server.fill()
    for _ in range(50):
        if (response := server.http.post("/v1/users", json={"name": os.urandom(30).hex()})).is_error:
            return detail(response, 507)
    return None


def test_a_job_that_holds_the_base_of_a_finished_adapter_is_not_deleted(store):
    done = finished_job(store)
    later = store.jobs.claim(queue(store, models={"m": str(store.home.job(done.id) / "2-merge/model")}).id)
    store.jobs.finish_stage(later.id, 0, Result(metrics={}, artifacts=[]))
    store.jobs.apply(later.id, "fail")
    with pytest.raises(Conflict, match=f"base of the adapters of {later.id}"):
        store.disk.delete_job(done.id)
    for job in (later, done):
        store.disk.delete_job(job.id)
    assert store.disk.belongings(ADMIN) == []
