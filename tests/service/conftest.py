import pytest

from onecard.store.home import Home
from onecard.store.store import Store
from tests.service.harness import Server, write_rows
from tests.service.hub import hub  # noqa: F401 - A fixture.
from tests.service.machine import Machine, working
from tests.service.seven_b import card
from tests.tiny import save_tiny_model

JOB = """
name: "[bold]all four[/bold]"
model: tiny
stages:
  - {kind: sft, data: sft.jsonl, steps: 3, batch_size: 4, learning_rate: 1e-3}
  - {kind: reward, data: pairs.jsonl, eval_data: pairs.jsonl, steps: 2, batch_size: 4}
  - {kind: ppo, data: {file: asks.jsonl, columns: {prompt: ask}}, steps: 2, batch_size: 4, max_new_tokens: 4}
  - {kind: merge}
"""


@pytest.fixture
def store(tmp_path):
    return Store.prepare(Home(tmp_path / "home"))


@pytest.fixture
def quick_worker(monkeypatch):
    monkeypatch.setattr("onecard.worker.worker.POLL_SECONDS", 0.05)
    monkeypatch.setattr("onecard.worker.runner.POLL_SECONDS", 0.05)
    monkeypatch.setattr("onecard.worker.card_watch.PROBE_SECONDS", 0.1)
    monkeypatch.setattr("onecard.worker.turns.REVIEW_SECONDS", 0.2)


@pytest.fixture
def machine(store, quick_worker):
    with working(store, Machine(card())) as machine:
        yield machine


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A user's folder: a job file, its data, and a model."""
    folder = tmp_path_factory.mktemp("project")
    save_tiny_model(folder / "models" / "tiny")
    prompts = [f"Question {number}?" for number in range(12)]
    write_rows(folder / "sft.jsonl", [*({"prompt": p, "completion": "Yes."} for p in prompts), {"prompt": 7}])
    write_rows(folder / "pairs.jsonl", [{"prompt": p, "chosen": "Yes.", "rejected": "No."} for p in prompts])
    write_rows(folder / "asks.jsonl", [{"ask": p} for p in prompts])
    (folder / "job.yaml").write_text(JOB)
    return folder


@pytest.fixture(scope="session")
def server(tmp_path_factory, project):
    with Server(
        tmp_path_factory.mktemp("server"), "--memory=4GiB", "--headroom=512MiB", f"--models={project / 'models'}"
    ) as server:
        yield server


@pytest.fixture(scope="session")
def sft_data(server, project):
    return server.client.upload(project / "sft.jsonl")["id"]


@pytest.fixture(scope="session")
def member(server):
    """The token of someone who is no admin and owns nothing."""
    return server.client.add_user("member")["token"]


@pytest.fixture(scope="session")
def submitted(server, project):
    """What `onecard submit --watch` printed for a job of all four stages."""
    done = server.cli("submit", project / "job.yaml", "--watch")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def finished(server, submitted):
    return next(job for job in server.client.jobs() if job["id"] in submitted)
