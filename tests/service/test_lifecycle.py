"""Real signals to real processes. Starting a stage takes seconds, so one long job goes through a lot."""

import signal
import subprocess
from pathlib import Path

import psutil

from onecard.client.credentials import local_credentials
from tests.service.harness import ONECARD, Server, is_gone, wait_for

STAGE = "onecard.pipeline.run_stage"


def endless(data):
    return {"model": "tiny", "stages": [{"kind": "sft", "data": data, "steps": 100_000, "batch_size": 2}]}


def step_of(server, job_id):
    job = server.client.job(job_id)
    assert job["status"] != "failed", job["error"]
    return job["stages"][0]["step"]


def wait_for_more_steps(server, job_id):
    reached = step_of(server, job_id)
    return wait_for(lambda: step_of(server, job_id) > reached)


def wait_for_status(server, job_id, status, seconds=60):
    return wait_for(lambda: server.client.job(job_id)["status"] == status, seconds)


def starts(server, job_id):
    return [event["step"] for event in server.client.events(job_id, "started")]


def test_a_job_outlasts_crashes_and_restarts_until_it_is_cancelled(tmp_path, project):
    server = Server(tmp_path, f"--models={project / 'models'}")
    with server:
        spec = endless(server.client.upload(project / "sft.jsonl")["id"])
        job_id = server.client.submit(spec, idempotency_key="once")["id"]
        assert server.client.submit(spec, idempotency_key="once")["id"] == job_id
        wait_for_more_steps(server, job_id)
        stage = server.process_of(STAGE)
        assert "ONECARD_TOKEN" not in stage.environ()
        assert server.client.gpu()["job"] == job_id

        api = server.process_of("onecard.server")
        api.kill()
        api.wait(10)
        assert wait_for_more_steps(server, job_id)
        assert server.process_of(STAGE) == stage
        family = psutil.Process(server.process.pid).children(recursive=True)

    assert server.process.returncode == 0
    assert all(map(is_gone, family))

    with server:
        wait_for(lambda: len(starts(server, job_id)) == 2)
        assert starts(server, job_id)[1] > 0

        stage = server.process_of(STAGE)
        server.process_of("onecard.worker").kill()
        assert wait_for(lambda: is_gone(stage), seconds=10)
        wait_for(lambda: len(starts(server, job_id)) == 3)
        wait_for_more_steps(server, job_id)

        assert server.cli("pause", job_id).returncode == 0
        wait_for_status(server, job_id, "paused")
        steps = [event["step"] for event in server.client.metrics(job_id)]
        assert steps == list(range(1, step_of(server, job_id) + 1))
        assert [event["step"] for event in server.client.events(job_id, "checkpoint")][-1] == steps[-1]

        assert server.cli("resume", job_id).returncode == 0
        wait_for(lambda: server.process_of(STAGE)).kill()
        watched = server.cli("watch", job_id)
        assert watched.returncode == 1
        assert "Stage 1-sft failed. The stage was killed" in watched.stdout

        assert server.client.steer(job_id, "resume")["error"] is None
        stage = wait_for(lambda: server.process_of(STAGE))
        assert "keeps running" in interrupt_watch(server, job_id)
        assert server.cli("cancel", job_id).returncode == 0
        wait_for_status(server, job_id, "cancelled", seconds=10)
        assert is_gone(stage)


def interrupt_watch(server, job_id):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell starts background jobs with SIGINT ignored, and that is inherited.
    default_sigint = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen([*ONECARD, "watch", job_id], env=server.environment, **pipes, **default_sigint) as watcher:
        watcher.stdout.readline()
        watcher.send_signal(signal.SIGINT)
        _, complaint = watcher.communicate(timeout=30)
    assert (watcher.returncode, server.client.job(job_id)["status"]) == (130, "running")
    return complaint


def test_a_killed_supervisor_leaves_nothing_running(tmp_path):
    with Server(tmp_path) as server:
        children = psutil.Process(server.process.pid).children()
        server.process.kill()
        assert len(children) == 2
        assert wait_for(lambda: all(map(is_gone, children)), seconds=20)
        assert (server.home / "server.url").exists()
        assert local_credentials(server.home) is None


def test_a_hangup_stops_the_server_in_good_order(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be running under nohup.
    with Server(tmp_path) as server:
        signal.signal(signal.SIGHUP, before)
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait(30) == 0
        assert not (server.home / "server.url").exists()


def test_a_second_server_is_refused_the_home_and_the_port(server, tmp_path):
    same_home = server.cli("serve", "--port=0")
    same_port = server.cli("serve", f"--home={tmp_path}", f"--port={server.http.base_url.port}")
    assert (same_home.returncode, same_port.returncode) == (1, 1)
    assert "Another `onecard serve`" in same_home.stderr
    assert "--port" in same_port.stderr
    assert server.cli("jobs").returncode == 0


def test_the_api_and_the_worker_have_not_loaded_torch_even_after_a_job(server, finished):
    for module in ("onecard.server", "onecard.worker"):
        libraries = {part for mapped in server.process_of(module).memory_maps() for part in Path(mapped.path).parts}
        assert "pydantic_core" in libraries
        assert not libraries & {"torch", "tokenizers"}
