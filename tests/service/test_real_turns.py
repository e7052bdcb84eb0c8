"""Turns, trials and reuse with a tiny real model, through the real API and worker."""

import os
import shutil
from dataclasses import dataclass

import pytest
from fastapi.testclient import TestClient

from onecard.pipeline.checks import Refusal
from onecard.pipeline.errors import JobError
from onecard.pipeline.preflight import answer
from onecard.pipeline.protocol import Result
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.kinds import run
from onecard.server.app import create_app
from onecard.server.context import Service
from onecard.store.card import Limits, write_reading
from onecard.worker.local import LocalLauncher
from tests.service.harness import detail, wait_for, write_rows
from tests.service.machine import working
from tests.service.seven_b import card
from tests.service.test_lifecycle import WEIGHTS, steps_in, unbroken_weights


@dataclass
class Finished:
    result: Result

    def poll(self):
        return self.result


class InThisProcess(LocalLauncher):
    """A process for each stage would cost seconds."""

    def __init__(self):
        super().__init__(Limits(memory=2**32))
        self.ran = []

    def start(self, folder):
        self.ran.append(folder.path.name)
        run(Context(folder.read_order(), folder))
        return Finished(folder.read_result())


class Person:
    def __init__(self, app, token):
        self.http = TestClient(app, headers={"Authorization": f"Bearer {token}"})

    def upload(self, file):
        return self.http.post("/v1/datasets", files={"file": (file.name, file.read_bytes())}).json()["id"]

    def post(self, *stages, name=None, **options):
        return self.http.post("/v1/jobs", json={"name": name, "model": "tiny", "stages": stages}, params=options)

    def finish(self, *stages, **options):
        answer = self.post(*stages, **options)
        assert answer.status_code == 201, answer.text
        return self.ended(answer.json()["id"])

    def ended(self, job_id):
        job = wait_for(lambda: (job := self.http.get(f"/v1/jobs/{job_id}").json())["finished_at"] and job)
        assert job["status"] == "succeeded", job["error"]
        return job

    def read(self, job, part, **filters):
        return self.http.get(f"/v1/jobs/{job['id']}/{part}", params=filters).json()["data"]


@pytest.fixture
def models(project, tmp_path):
    return shutil.copytree(project / "models", tmp_path / "models")


@pytest.fixture
def people(store, models, quick_worker, monkeypatch):
    def check_here(check, _):
        if isinstance(report := answer(check), Refusal):
            raise JobError(report.message)
        return report

    for module in ("planning", "routes.datasets"):
        monkeypatch.setattr(f"onecard.server.{module}.run_check", check_here)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    app = create_app(Service(store, [models]))
    return [Person(app, store.users.add(name)) for name in ("ada", "bob")]


@pytest.fixture
def launcher(store, people):
    with working(store, InThisProcess()) as launcher:
        yield launcher


def stages_for(person, project):
    sft, pairs = (person.upload(project / name) for name in ("sft.jsonl", "pairs.jsonl"))
    return [
        {"kind": "sft", "data": sft, "steps": 2, "batch_size": 4},
        {"kind": "reward", "data": pairs, "steps": 2, "batch_size": 4},
        {"kind": "ppo", "data": pairs, "steps": 2, "batch_size": 4, "max_new_tokens": 4},
        {"kind": "merge"},
    ]


def reused(job):
    return [stage["reused_from"] for stage in job["stages"]]


def test_a_short_job_passes_a_long_one_which_ends_with_an_unbroken_runs_weights(store, people, project, tmp_path):
    ada, bob = people
    store.queue.set_slice(0.01)
    long, short = (stages_for(person, project)[0] for person in people)
    with working(store, LocalLauncher(Limits(memory=2**32))):
        # Drained, so that both wait when the long one starts, however quick the machine is.
        store.queue.drain("admin")
        long_id, short_id = ada.post(long | {"steps": 30}).json()["id"], bob.post(short | {"steps": 1}).json()["id"]
        store.queue.drain(None)
        short_job, long_job = bob.ended(short_id), ada.ended(long_id)

    assert long_job["started_at"] < short_job["started_at"] < short_job["finished_at"] < long_job["finished_at"]
    folder = store.home.stage(long_id, "1-sft")
    first, resumed_after = steps_in(folder, "started")
    assert (first, 0 < resumed_after < 30, steps_in(folder, "step")) == (0, True, list(range(1, 31)))
    assert not [note for note in ada.read(long_job, "events", type="note") if "crashed" in note["message"]]
    assert (store.home.job(long_id) / WEIGHTS).read_bytes() == unbroken_weights(folder.read_order(), tmp_path / "whole")


def test_a_job_with_one_stage_changed_reuses_those_before_it_and_outlives_their_source(people, project, launcher):
    ada, _ = people
    stages = stages_for(ada, project)
    first = ada.finish(*stages)
    same = ada.post(*stages, name="again").json()
    assert (same["status"], reused(same)) == ("succeeded", [first["id"]] * 4)
    for part, field in (("artifacts", "sha256"), ("metrics", "metrics"), ("samples", "reply")):
        assert [each[field] for each in ada.read(same, part)] == [each[field] for each in ada.read(first, part)] != []
    assert "Reused from" in ada.read(same, "events", type="note", stage="3-ppo")[0]["message"]

    assert ada.http.delete(f"/v1/jobs/{first['id']}").status_code == 204
    assert ada.http.delete(f"/v1/jobs/{same['id']}/merged").status_code == 204
    launcher.ran.clear()
    assert "drift" in ada.finish(*stages)["stages"][3]["metrics"]
    changed = ada.finish(*stages[:2], stages[2] | {"beta": 0.2})
    assert (launcher.ran, list(map(bool, reused(changed)))) == (["4-merge", "3-ppo"], [True, True, False])
    assert ada.http.get(f"/v1/jobs/{changed['id']}/artifacts/{WEIGHTS}").status_code == 200


def test_a_stage_is_run_again_if_anything_that_it_reads_differs(store, people, project, launcher, models):
    ada, bob = people
    sft, _, ppo, _ = stages_for(ada, project)
    store.queue.drain("admin")
    one, twin = (ada.post(sft).json()["id"] for _ in range(2))
    store.queue.drain(None)
    assert reused(ada.ended(twin)) == [one]
    assert reused(ada.finish(sft, reuse=False)) == [None]
    assert reused(ada.finish(sft | {"data": ppo["data"]})) == [None]
    assert reused(bob.finish(stages_for(bob, project)[0])) == [None]
    os.utime(models / "tiny/model.safetensors")
    assert reused(ada.finish(sft)) == [None]

    store.home.rewards.mkdir()
    (rule := store.home.rewards / "ours.py").write_text(
        "def size(completions, **_):\n    return [1.0] * len(completions)"
    )
    ruled = ppo | {"reward": {"function": "ours.size"}, "steps": 1}
    assert reused(ada.finish(ruled)) == [None] != reused(ada.finish(ruled))
    rule.write_text(rule.read_text().replace("1.0", "20.0"))
    store.queue.drain("admin")
    assert reused(ada.post(ruled).json()) == [None]


def test_a_stage_is_not_taken_from_a_job_that_the_submitter_may_not_read(store, people, project, launcher):
    ada, bob = people
    data = stages_for(ada, project)[0]
    source = ada.finish(data)
    ada.http.put(f"/v1/jobs/{source['id']}/readers", json={"readers": ["bob"]})
    merge = {"kind": "merge", "policy": {"job": source["id"]}}
    private = ada.finish(merge)
    own = bob.finish(merge)
    assert reused(own) == [None]
    bob.http.delete(f"/v1/jobs/{own['id']}")
    ada.http.put(f"/v1/jobs/{private['id']}/readers", json={"readers": ["bob"]})
    assert reused(bob.finish(merge)) == [private["id"]]


def test_a_trial_runs_a_few_steps_of_every_stage_and_never_stands_for_the_real_thing(
    people, project, launcher, tmp_path
):
    ada, _ = people
    rows = [{"prompt": f"Question {number}?", "chosen": "Yes.", "rejected": "No."} for number in range(2500)]
    big = ada.upload(write_rows(tmp_path / "big.jsonl", rows))
    sft, reward, ppo, merge = stages_for(ada, project)
    trial = ada.finish(
        sft,
        reward | {"data": big, "steps": None, "epochs": 3, "eval_size": 2200, "eval_every": 1},
        ppo | {"steps": 5000, "warmup": 100, "eval_data": big},
        {"kind": "evaluate"},
        merge,
        trial=True,
    )
    assert (trial["trial"], [stage["step"] for stage in trial["stages"][:3]]) == (True, [2, 3, 3])
    assert trial["stages"][1]["metrics"]["eval_pairs"] == 4
    assert [stage["batch_size"] for stage in trial["spec"]["stages"][:3]] == [4, 4, 4]
    assert (trial["spec"]["stages"][2]["guards"], trial["spec"]["stages"][3]["replies"]) == (False, 64)
    assert "eval_reward" in trial["stages"][2]["metrics"]

    assert reused(ada.finish(trial["spec"]["stages"][0])) == [None]
    assert "is a trial" in detail(ada.post(sft | {"policy": {"job": trial["id"]}}), 422)
    assert "warmup" in detail(ada.post(sft | {"warmup": 9}, trial=True), 422)


def test_a_job_is_planned_and_settled_for_the_least_of_several_cards_that_can_run_it(store, people, project):
    ampere = card().model_copy(update={"id": "box:0", "name": "3060", "capability": (8, 6)})
    write_reading(store.home, ampere, card().model_copy(update={"id": "box:1"}))
    person = people[0]
    job = {"model": "tiny", "stages": [{"kind": "sft", "data": person.upload(project / "sft.jsonl")}]}
    assert person.http.post("/v1/plans", json=job | {"precision": "bf16"}).json()["card"]["name"] == "3060"
    assert person.http.post("/v1/jobs", json=job).json()["spec"]["precision"] == "fp16"
