"""What the worker does when a stage crashes or hangs, the card is lost, or the disk is short."""

import os
import re
import signal
import sys

import psutil
import pytest

from onecard.pipeline.inputs import Inputs, Pinned
from onecard.pipeline.memory.footprint import GIB
from onecard.pipeline.protocol import Checkpointed, Failed, Stepped
from onecard.worker.launcher import CardLost
from onecard.worker.local import StageProcess
from onecard.worker.runner import MOST_CRASHES
from tests.service.harness import is_gone, wait_for
from tests.service.machine import Machine, end, error_of, held, notes, view, working
from tests.service.seven_b import SPEC, card, queue

SPINNING = "import time\nwhile True: print('still here', flush=True); time.sleep(0.01)"
WRITING = "import time\nfor _ in range(40): open('model.partial', 'a').write('x'); time.sleep(0.05)\n" + SPINNING


def statuses(store, job):
    return [row.data["status"] for row in store.history.page(job.id, ["status"], after=0, limit=100)]


def test_a_stage_resumes_after_crashes_until_too_many_come_with_no_new_checkpoint(store, machine):
    job, behind = queue(store), queue(store)
    machine.process(1).kill()
    machine.process(2).terminate()
    # The first of these checkpoints is progress. Saving the same step again is not.
    for attempt in range(3, 3 + MOST_CRASHES):
        machine.stage(attempt).append_event(Checkpointed(step=4))
        machine.process(attempt).send_signal(signal.SIGUSR1)
    assert re.match(r"Stage 1-sft failed. It crashed 5 times with no new checkpoint.*signal 10", error_of(store, job))
    assert [re.search(r"try (\d)", note)[1] for note in notes(store, job)] == list("232345")
    assert statuses(store, job) == ["queued", "running", "failed"]
    assert machine.stage(3 + MOST_CRASHES).path.parent.name == behind.id
    assert store.jobs.apply(job.id, "resume").stages[0].crashes == 0


def test_a_fault_in_the_job_itself_is_not_tried_again(store, machine):
    job = queue(store)
    end(machine.stage(1), Failed(message="The gradients were NaN."))
    assert (error_of(store, job), len(machine.started)) == ("Stage 1-sft failed. The gradients were NaN.", 1)


def test_a_stage_is_killed_once_only_its_log_grows_and_the_queue_moves_on(store, quick_worker):
    with working(store, Machine(card(), WRITING), stall_minutes=0.025) as machine:
        job, behind = queue(store), queue(store)
        assert re.search(r"no progress for 0.025 minutes.*--stall-minutes", error_of(store, job))
        assert is_gone(machine.process(1))
        assert "still here" in machine.stage(1).log.read_text()
        assert not (machine.stage(1).path / "model.partial").exists()
        assert machine.stage(2).path.parent.name == behind.id


def test_a_lost_card_holds_the_queue_and_costs_no_retry(store, machine):
    job, behind = queue(store), queue(store)
    for attempt, crashed in enumerate((True, False), 1):
        folder = machine.stage(attempt)
        machine.reading = CardLost("GPU is lost.")
        assert held(store, behind, "lost") == "the card, which is lost. GPU is lost"
        assert not is_gone(machine.process(attempt))
        end(folder, Failed(message="CUDA error: unknown error", crashed=crashed))
        held(store, job, "lost")
        assert (view(store, job).stages[0].crashes, len(machine.started)) == (0, attempt)
        machine.reading = card()
        wait_for(lambda: view(store, behind).waiting_for == f"{job.id} to leave the card")
    assert machine.stage(3) == folder
    assert "CUDA error" in notes(store, job)[0]


def test_a_job_waits_for_the_disk_that_its_output_needs_and_a_smaller_one_passes(store, quick_worker):
    with working(store, Machine(card()), disk_floor=store.disk.free_bytes() - 8 * GIB) as machine:
        merging, small = queue(store), queue(store, SPEC.model_copy(update={"stages": SPEC.stages[:1]}))
        assert re.match(r"disk: the job will write 1[34]\.\d GiB and must leave", held(store, merging, "disk"))
        end(machine.stage(1))
        wait_for(lambda: view(store, small).status == "succeeded")
        assert statuses(store, merging) == ["queued"]


def test_a_download_goes_on_beside_another_job_and_one_that_cannot_succeed_fails_its_own(store, hub, machine):
    def needing(repo, weights):
        commit = hub.push(repo, {"config.json": "{}", "model.safetensors": bytes(2**21)})
        folder = hub.home / f"hub/models--{repo.replace('/', '--')}/snapshots/{commit}"
        pinned = Pinned(repo=repo, commit=commit, weights={weights: 2**21})
        return queue(store, inputs=Inputs(datasets={}, models={repo: str(folder)}, hub={repo: pinned}))

    hub.stall_at["model.safetensors"] = 2**20
    fetching, hopeless = needing("org/model", "model.safetensors"), needing("org/gone", "withdrawn.safetensors")
    ready = queue(store)
    assert machine.stage(1).path.parent.name == ready.id
    assert held(store, fetching, "50%").startswith("the download of org/model")
    hub.stall_at = {}
    held(store, fetching, "to leave the card")
    assert "org/gone" in error_of(store, hopeless)
    end(machine.stage(1))
    end(machine.stage(2))
    assert machine.stage(3).path.parent.name == fetching.id


def test_a_stage_that_outlived_its_worker_is_gone_before_the_next_starts(store, quick_worker):
    job = store.jobs.claim(queue(store).id)
    folder = store.home.stage(job.id, "1-sft")
    folder.path.mkdir(parents=True)
    folder.append_event(Stepped(step=3, metrics={"seconds": 1}))
    run = StageProcess([sys.executable, "-Sc", SPINNING], folder, os.environ)
    wait_for(folder.log.read_text)
    stuck = psutil.Process(run._process.pid)
    stuck.suspend()
    with working(store, Machine(card())) as machine:
        assert machine.stage(1) == folder
        assert is_gone(stuck)
        assert (view(store, job).stages[0].step, view(store, job).stages[0].crashes) == (3, 0)


def test_checkpoints_outlast_a_cancel_and_go_once_the_stage_has_succeeded(store, machine):
    job = queue(store)
    folder = machine.stage(1)
    for file in ("checkpoints/00000004-abc.pt", "adapter.partial/weights"):
        (folder.path / file).parent.mkdir()
        (folder.path / file).touch()
    store.jobs.apply(job.id, "cancel")
    wait_for(lambda: view(store, job).status == "cancelled", seconds=10)
    assert (len(folder.checkpoint_files()), list(folder.path.glob("*.partial"))) == (1, [])
    store.jobs.apply(job.id, "resume")
    end(machine.stage(2))
    machine.stage(3)
    assert not folder.checkpoints.exists()


@pytest.mark.parametrize(
    ("actions", "status"),
    [("pause resume", "running"), ("cancel resume", "running"), ("pause cancel", "cancelled"), ("pause", "paused")],
)
@pytest.mark.parametrize("worker_is_up", [True, False])
def test_the_last_of_several_requests_holds(store, quick_worker, actions, status, worker_is_up):
    job, machine = queue(store), Machine(card())

    def ask():
        for action in actions.split():
            store.jobs.apply(job.id, action)

    if not worker_is_up:
        store.jobs.claim(job.id)
        ask()
    with working(store, machine):
        if worker_is_up:
            machine.stage(1)
            ask()
        wait_for(lambda: store.jobs.get(job.id).state == status)
        alive = int(status == "running")
        assert wait_for(lambda: sum(not is_gone(process) for *_, process in machine.started) == alive)
