"""A real worker and queue beside other programs. The test sets the reading of the card; stages are short programs."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from onecard.pipeline.checks import JobReport
from onecard.pipeline.errors import JobError
from onecard.pipeline.inputs import Inputs
from onecard.pipeline.memory.footprint import GIB
from onecard.pipeline.memory.planner import Planner
from onecard.pipeline.memory.workload import workload_of
from onecard.pipeline.protocol import Failed, Noted, Result, Stepped
from onecard.pipeline.spec import Lora
from onecard.worker.admission import Start, Wait, admit
from onecard.worker.local import LocalRack
from onecard.worker.safeguards import Safeguards
from onecard.worker.standalone import run_stages
from onecard.worker.worker import Worker
from tests.service.harness import wait_for
from tests.service.machine import SAFEGUARDS, Machine, end, error_of, held, notes, view
from tests.service.seven_b import FACTS, SPEC, card, queue


def starved():
    return Failed(message="Step 3 does not fit, even with the smallest plan.", out_of_memory=True)


def decide(reading, index=0):
    return admit(SPEC, index, FACTS, reading, Machine(reading).host_holders)


def plan_on(reading):
    return Planner(workload_of(SPEC, 0, FACTS), reading).fastest()


def test_a_job_waits_for_the_program_that_holds_its_memory_and_then_starts_by_itself(store, machine):
    machine.reading = card(taken=9.5)
    first, second = queue(store), queue(store)
    assert re.fullmatch(
        r"GPU memory: 1-sft needs \d\.\d GiB, and can have 1\.5\. Most is held by game \(pid 4242, 9\.5 GiB\)",
        held(store, first),
    )
    assert store.jobs.apply(first.id, "pause").state == "paused"
    assert held(store, second)
    assert store.jobs.apply(second.id, "cancel").state == "cancelled"
    store.jobs.apply(first.id, "resume")
    assert held(store, first)
    assert (machine.started, view(store, first).started_at) == ([], None)

    machine.reading = card()
    order = machine.stage(1).read_order()
    assert (order.card.budget_bytes, order.card.host_bytes) == (11 * GIB, 12 * GIB)
    assert (view(store, first).status, view(store, first).waiting_for, notes(store, first)) == ("running", None, [])


def test_a_job_that_can_start_passes_one_that_waits_for_memory(store, machine):
    machine.reading = card(taken=5)
    large, small = queue(store, SPEC.model_copy(update={"lora": Lora(rank=128)})), queue(store)
    assert machine.stage(1).path.parent.name == small.id
    machine.reading = card()
    end(machine.stage(1))
    end(machine.stage(2))
    assert machine.stage(3).path.parent.name == large.id


def test_a_stage_plans_around_another_program_and_the_next_one_may_wait(store, machine):
    machine.reading = card(taken=4)
    job = queue(store)
    assert machine.stage(1).read_order().card.budget_bytes == 7 * GIB
    (note,) = wait_for(lambda: notes(store, job))
    assert "leave 7.0 GiB of the GPU" in note and "game (pid 4242, 4.0 GiB)" in note

    machine.reading = card(taken=10.5)
    end(machine.stage(1))
    assert "2-merge needs" in held(store, job)
    machine.reading = card()
    end(machine.stage(2))
    wait_for(lambda: view(store, job).status == "succeeded")


def test_a_stage_that_is_crowded_out_waits_and_one_that_is_not_fails(store, machine):
    job = queue(store)
    folder = machine.stage(1)
    machine.reading = card(taken=9)
    end(folder, starved())
    assert "game" in held(store, job)
    assert "queued again" in notes(store, job)[0]

    machine.reading = card()
    end(machine.stage(2), starved())
    wait_for(lambda: view(store, job).status == "failed")


def test_a_stage_that_was_killed_is_not_taken_for_one_that_was_crowded_out(store, machine):
    job = queue(store)
    machine.stage(1)
    machine.reading = card(taken=9)
    machine.process(1).kill()
    held(store, job)
    assert (view(store, job).stages[0].crashes, "SIGKILL" in notes(store, job)[0]) == (1, True)


def test_a_job_outlasts_a_reading_that_cannot_be_written(store, machine, caplog):
    job = queue(store)
    machine.stage(1)

    def block_the_file():
        store.home.card.unlink(missing_ok=True)
        with suppress(FileExistsError):
            store.home.card.mkdir()
        return store.home.card.is_dir()

    wait_for(block_the_file)
    wait_for(lambda: "cannot be written" in caplog.text, seconds=20)
    end(machine.stage(1))
    end(machine.stage(2))
    wait_for(lambda: view(store, job).status == "succeeded", seconds=20)


def test_a_job_that_trips_the_worker_fails_alone_and_leaves_the_card(store, machine, monkeypatch):
    def admit_but_one(job, *rest):
        return 1 / 0 if job.name == "odd" else admit(job, *rest)

    monkeypatch.setattr("onecard.worker.room.admit", admit_but_one)
    unplannable, garbled, _ = queue(store, SPEC.model_copy(update={"name": "odd"})), queue(store), queue(store)
    assert "ZeroDivisionError" in error_of(store, unplannable)
    machine.stage(1).append_event(Stepped(step=1, metrics={}))
    assert "KeyError" in error_of(store, garbled)
    assert machine.started[0][1].poll()
    assert machine.stage(2)


@pytest.mark.parametrize(("action", "state"), [("pause", "paused"), ("cancel", "cancelled"), (None, "queued")])
def test_a_request_to_stop_at_the_end_of_a_stage_keeps_the_next_from_starting(store, action, state):
    class Finishing(Machine):
        def start(self, folder):
            folder.write_result(Result(metrics={}, artifacts=[]))
            (folder.path / "end").touch()
            store.jobs.apply(job.id, action) if action else worker.stop()
            return super().start(folder)

    machine, job = Finishing(card()), queue(store)
    worker = Worker(store, LocalRack(machine), Safeguards(**SAFEGUARDS))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(worker.run)
        try:
            wait_for(lambda: machine.started and store.jobs.get(job.id).state == state)
        finally:
            worker.stop()
    job = store.jobs.get(job.id)
    assert (job.state, job.current_stage.name, len(machine.started)) == (state, "2-merge", 1)


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/model.safetensors").write_text("first")
    return tmp_path / "m/model.safetensors"


def test_no_stage_starts_on_a_model_that_has_been_replaced(store, machine, weights):
    job = queue(store, models={"m": str(weights.parent)})
    folder, submitted = machine.stage(1), weights.stat()
    weights.write_text("another")
    end(folder)
    assert re.match(r"Stage 2-merge failed.*changed since.*m/model\.safetensors", error_of(store, job))

    weights.write_text("first")
    os.utime(weights, ns=(submitted.st_atime_ns, submitted.st_mtime_ns))
    weights.with_name("README.md").touch()
    store.jobs.apply(job.id, "resume")
    assert machine.stage(2)


def test_a_run_with_no_server_refuses_a_replaced_model_too(tmp_path, weights):
    machine, inputs = Machine(card(taken=9)), Inputs(datasets={}, models={"m": str(weights.parent)})
    news = run_stages(JobReport(job=SPEC, facts=FACTS, notes=[]), inputs, machine, tmp_path)
    next(news)
    weights.unlink()
    machine.reading = card()
    with pytest.raises(JobError, match="changed since"):
        next(news)


def test_a_job_waits_rather_than_stream_because_of_another_program():
    assert plan_on(card(budget=4)).streamed_layers
    wait = decide(card(taken=7))
    need = float(re.search(r"needs (\S+) GiB", wait.reason)[1])
    assert not plan_on(decide(card(taken=11 - need - 0.05)).card).streamed_layers
    assert isinstance(decide(card(taken=11 - need + 0.2)), Wait)
    assert isinstance(decide(card(taken=7.2, budget=4)), Start)


def test_headroom_stays_free_and_a_cap_on_a_large_card_is_not_lowered():
    desktop = card(taken=2, budget=10).model_copy(update={"headroom_bytes": GIB})
    assert decide(desktop).card.budget_bytes == 8 * GIB
    start = decide(card(taken=2, budget=8))
    assert (start.card.budget_bytes, start.note) == (8 * GIB, None)


@pytest.mark.parametrize("index", [0, 1])
def test_a_job_waits_for_host_memory_too(index):
    reason = decide(card(host_free=1), index).reason
    assert reason.startswith("host memory") and "held by browser (pid 8, 9.0 GiB), editor" in reason


def test_a_job_that_waiting_cannot_help_is_started_to_say_why():
    assert isinstance(decide(card(taken=10, budget=1)), Start)


def test_on_a_cpu_the_budget_never_follows_free_memory():
    cpu = card(budget=30).model_copy(update={"device": "cpu", "host_bytes": None, "free_bytes": 20 * GIB})
    assert decide(cpu).card.budget_bytes == 30 * GIB
    assert "browser" in decide(cpu.model_copy(update={"free_bytes": GIB})).reason


def test_a_run_with_no_server_waits_too(tmp_path):
    report = JobReport(job=SPEC, facts=FACTS, notes=[])
    _, news = next(run_stages(report, Inputs(datasets={}, models={}), Machine(card(taken=9)), tmp_path))
    assert isinstance(news, Noted) and news.message.startswith("Waiting for GPU memory")
