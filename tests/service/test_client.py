"""The parts of the client that need no server."""

import io
import unicodedata
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import typer
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from onecard.client.api import UPLOAD_BYTES, Client
from onecard.client.cli import app
from onecard.client.credentials import Credentials, find_credentials, save_credentials
from onecard.client.errors import ClientError, Refused, Unreachable
from onecard.client.job_file import load_job
from onecard.client.metrics import show_metrics
from onecard.client.options import parse_headroom, parse_size
from onecard.client.patience import patiently
from onecard.client.progress import progress
from onecard.client.screen import Screen, inert
from onecard.client.sending import submit_file
from onecard.client.transfers import transfer
from onecard.client.wording import dataset_summary
from onecard.pipeline.errors import JobError
from onecard.server.gate import UPLOAD_LIMIT
from onecard.server.routes import plans

LOCAL = Credentials("http://127.0.0.1:1", "the admin's")
SAVED = Credentials("http://team.invalid", "mine")


@pytest.fixture
def signed_in(tmp_path, monkeypatch):
    """Someone with a server in the default home, who has also logged in to another."""
    for name in ("ONECARD_URL", "ONECARD_TOKEN", "ONECARD_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    (tmp_path / "onecard").mkdir()
    (tmp_path / "onecard/server.url").write_text(LOCAL.url)
    (tmp_path / "onecard/admin.token").write_text(LOCAL.token)
    save_credentials(SAVED)
    with FileLock(tmp_path / "onecard/serve.lock"):
        yield tmp_path / "onecard"


def test_the_environment_comes_before_a_login_and_that_before_the_default_home(signed_in, monkeypatch):
    assert find_credentials() == SAVED
    monkeypatch.setenv("ONECARD_HOME", str(signed_in))
    assert find_credentials() == LOCAL
    monkeypatch.setenv("ONECARD_URL", f"{SAVED.url}/")
    assert find_credentials() == SAVED
    monkeypatch.setenv("ONECARD_TOKEN", "given")
    assert find_credentials() == Credentials(SAVED.url, "given")


def test_a_token_on_disk_never_goes_to_another_url(signed_in, monkeypatch):
    monkeypatch.setenv("ONECARD_URL", "http://other.invalid")
    with pytest.raises(ClientError, match="no token for"):
        find_credentials()


def test_each_distinct_file_is_named_once(tmp_path):
    (tmp_path / "a.csv").touch()
    (tmp_path / "job.yaml").write_text("""
        stages:
          - &first {data: a.csv, eval_data: [./a.csv, ds-0f]}
          - *first
          - {data: [{file: a.csv}, {file: a.csv, columns: {prompt: ask}}]}
    """)
    names = iter(["plain", "mapped"])
    first = {"data": ["plain"], "eval_data": ["plain", "ds-0f"]}
    assert load_job(tmp_path / "job.yaml", lambda _: next(names))["stages"] == [
        first,
        first,
        {"data": ["plain", "mapped"]},
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is not a job"),
        ("stages: [", "cannot be read"),
        ("stages: &loop [*loop]", "cannot be read"),
        ("stages: [{data: job.yaml}, {data: missing.csv}]", "no file .*missing.csv"),
        ("stages: [{data: {file: job.yaml, colums: {}}}]", "is not data"),
        ("stages:\n  - kind: sft\n    kind: ppo", "'kind' on line 3 repeats the one on line 2"),
        ("stages: [{data: {file: job.yaml, columns: {rejected: no}}}]", "in quotes"),
    ],
)
def test_a_bad_job_file_is_refused_before_any_upload(tmp_path, text, words):
    (tmp_path / "job.yaml").write_text(text)
    uploads = []
    with pytest.raises(ClientError, match=words):
        load_job(tmp_path / "job.yaml", uploads.append)
    assert uploads == []


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(max_codepoint=0xFF)))
def test_no_control_character_reaches_the_terminal(text):
    assert {char for char in inert(text).plain if unicodedata.category(char) == "Cc"} <= {"\n", "\t"}


@pytest.fixture
def screen():
    """A terminal."""
    screen = Screen()
    screen.console = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=100, _environ={})
    return screen


def test_a_transfer_is_a_bar_on_a_terminal_and_lines_elsewhere(screen, monkeypatch, capsys):
    monkeypatch.setattr("onecard.client.transfers.LINE_SECONDS", 0)
    for each in (screen, Screen()):
        with transfer(each, "Sending [b]", then="Checking [b]") as moved:
            moved(2_000_000, 2_000_000)
    assert all(words in screen.console.file.getvalue() for words in ("Checking [b]", "━", "2.0/2.0 MB"))
    assert capsys.readouterr().out == "Sending [b]: 2.0 MB of 2.0 MB\n"


def test_a_long_stage_is_shown_as_the_means_of_ten_runs_of_steps(capsys):
    steps = [{"stage": "1-sft", "step": step, "metrics": {"loss": step}} for step in range(1, 96)]
    steps[-1]["metrics"]["eval_loss"] = 0.5
    show_metrics(steps, Screen())
    lines = [line.split() for line in capsys.readouterr().out.strip().splitlines()]
    assert (len(lines), lines[1], lines[-1]) == (
        11,
        ["steps", "1-10", "5.500", "-"],
        ["steps", "91-95", "93.000", "0.500"],
    )


def test_patience_is_for_a_lost_or_busy_server_and_has_an_end(monkeypatch):
    def failing(*faults):
        return Mock(side_effect=[*faults, "answer"])

    monkeypatch.setattr("onecard.client.patience.POLL_SECONDS", 0)
    assert patiently(failing(Unreachable(), Refused("busy", 503))) == "answer"
    with pytest.raises(Refused, match=r"^revoked$"):
        patiently(failing(Refused("revoked", 401)))
    monkeypatch.setattr("onecard.client.patience.PATIENCE_SECONDS", 0)
    with pytest.raises(Unreachable):
        patiently(failing(Unreachable()))


def test_a_terminal_gets_a_bar_with_the_live_metrics(screen):
    metrics = {"loss": 0.25, "reward": 1.5, "kl": 2.0, "seconds": 3.0}
    with progress(screen) as show:
        show([{"name": "3-ppo", "status": "running", "step": 5, "steps": 40, "metrics": metrics, "eta_seconds": 105}])
    assert "━" in screen.console.file.getvalue()
    assert "5/40  loss 0.250  reward 1.500  kl 2.000  1m45s left" in screen.console.file.getvalue()


def test_every_command_that_ends_takes_json():
    commands = typer.main.get_command(app).commands
    plain = {name for name, command in commands.items() if not any("--json" in one.opts for one in command.params)}
    assert plain == {"serve", "demo"}


def test_a_file_that_the_server_would_refuse_for_its_size_is_not_sent(tmp_path):
    assert UPLOAD_BYTES == UPLOAD_LIMIT
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(UPLOAD_LIMIT + 1)
    with pytest.raises(ClientError, match=r"large\.csv has over 1 GiB"):
        Client(LOCAL).upload(tmp_path / "large.csv")


def test_an_upload_names_the_columns_that_are_not_trained_on():
    dataset = {"name": "a.csv", "rows": 1, "rows_by_kind": {"prompts": 1}, "skipped": {"count": 0}}
    assert dataset_summary(dataset | {"preview": [{"unused_columns": "'reply'"}]}).endswith("Not trained on: 'reply'")


def test_sizes_need_a_unit():
    assert [parse_size(text) for text in ("11GiB", "1.5 gb", "512MiB")] == [11 * 2**30, 1_500_000_000, 2**29]
    assert [parse_headroom(text) for text in ("0", "0GiB", "512MiB")] == [0, 0, 2**29]
    for text in ("11", "0GiB", "-1GB"):
        with pytest.raises(typer.BadParameter):
            parse_size(text)


def test_the_api_takes_bytes_and_just_the_sizes_that_the_command_line_does():
    assert plans.parse_size("1000") == 1000
    for text in (f"{number}{unit}" for number in ("8", "1.5 ") for unit in ("MB", "gb", "MiB", "GiB")):
        assert plans.parse_size(text) == parse_size(text)
    for text in ("8G", "1TB", "8KiB", "1.5"):
        with pytest.raises(JobError):
            plans.parse_size(text)
        with pytest.raises(typer.BadParameter):
            parse_size(text)


def test_a_merged_key_can_be_overridden_and_a_null_column_is_turned_off(tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text("stages: [&a {steps: 1, data: {file: job.yaml, columns: {context: }}}, {<<: *a, steps: 2}]")
    assert load_job(file, lambda source: source.columns)["stages"][1] == {"steps": 2, "data": [(("context", ""),)]}


def test_submit_tries_once_more_with_the_same_key_and_says_when_it_cannot_know(tmp_path, capsys):
    (tmp_path / "job.yaml").write_text("model: m")
    keys, faults = [], [Unreachable(), None, KeyboardInterrupt(), Unreachable(), Unreachable()]

    def submit(_, idempotency_key):
        keys.append(idempotency_key)
        if fault := faults.pop(0):
            raise fault
        return {"id": "job-1"}

    arguments = SimpleNamespace(submit=submit), tmp_path / "job.yaml", Screen()
    assert submit_file(*arguments) == {"id": "job-1"}
    for fault in (KeyboardInterrupt, Unreachable):
        with pytest.raises(fault):
            submit_file(*arguments)
        assert "may queue the job" in capsys.readouterr().out
    assert keys[0] == keys[1] != keys[2]
