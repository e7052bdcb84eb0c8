"""The command line as people use it, mostly on one job of all four stages."""

import csv
import json
import stat
import subprocess

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from onecard.client.api import Client
from onecard.client.credentials import Credentials
from onecard.store.home import Home
from onecard.store.store import Store
from tests.service.harness import ONECARD, wait_for
from tests.service.in_process import paused_job
from tests.service.relay import relay_to

STAGES = ["1-sft", "2-reward", "3-ppo", "4-merge"]
WEIGHTS = "4-merge/model/model.safetensors"


def test_submit_uploads_each_file_once_shows_progress_and_says_where_the_result_is(submitted, finished):
    assert submitted.count("Uploaded") == 3
    assert "line 13" in submitted
    assert all(f"{stage}  succeeded" in submitted for stage in STAGES)
    assert all(f" {metric} " in submitted for metric in ("loss", "accuracy", "reward", "kl"))
    assert "\x1b" not in submitted
    assert submitted.rstrip().endswith(f"onecard download {finished['id']} 4-merge/model")


def test_the_job_keeps_its_settled_spec_and_every_step(server, finished):
    assert finished["spec"]["precision"] == "fp32"
    steps = [(event["stage"], event["step"]) for event in server.client.metrics(finished["id"])]
    assert steps == [
        (stage, step + 1) for stage, count in zip(STAGES, (3, 2, 2, 0), strict=True) for step in range(count)
    ]
    assert {sample["stage"] for sample in server.client.samples(finished["id"])} == {"3-ppo"}


def test_the_downloaded_model_loads_with_stock_transformers(server, finished, tmp_path):
    done = server.cli("download", finished["id"], "4-merge/model", "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    assert [folder.name for folder in tmp_path.iterdir()] == ["4-merge"]
    tokens = AutoTokenizer.from_pretrained(tmp_path / "4-merge/model")("Hello", return_tensors="pt")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "4-merge/model")(tokens.input_ids).logits.isfinite().all()


def test_download_keeps_no_damaged_file_and_overwrites_none(server, finished, tmp_path):
    path = "1-sft/adapter/adapter_config.json"
    original = server.home / "jobs" / finished["id"] / path
    content = original.read_bytes()
    original.write_bytes(content + b" ")
    damaged = server.cli("download", finished["id"], path, "--output", tmp_path)
    original.write_bytes(content)
    assert (damaged.returncode, list((tmp_path / path).parent.iterdir())) == (1, [])
    assert "checksum" in damaged.stderr

    (tmp_path / path).write_text("mine")
    assert "differs" in server.cli("download", finished["id"], "--output", tmp_path).stderr
    assert [file.read_text() for file in tmp_path.rglob("*") if file.is_file()] == ["mine"]


def test_a_download_carries_on_after_each_break_and_after_ctrl_c(server, finished, tmp_path):
    content, sizes = (server.home / "jobs" / finished["id"] / WEIGHTS).read_bytes(), []

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with relay_to(server.credentials.url) as relay, Client(Credentials(relay.url, server.credentials.token)) as client:
        relay.cut_after = len(content) // 5
        with pytest.raises(KeyboardInterrupt):
            client.download(finished["id"], tmp_path, WEIGHTS, moved=interrupt)
        assert not (tmp_path / WEIGHTS).exists()
        (file,) = client.download(finished["id"], tmp_path, WEIGHTS, moved=lambda *both: sizes.append(both))
    assert (file.read_bytes(), list(file.parent.iterdir())) == (content, [file])
    assert sizes[0][0] > len(content) / 2
    assert sizes[-1] == (len(content), len(content))
    assert relay.carried < 1.2 * len(content)


@pytest.mark.parametrize("size", [10, 10**7])
def test_part_of_another_file_is_not_built_on(server, finished, tmp_path, size):
    (tmp_path / WEIGHTS).parent.mkdir(parents=True)
    (tmp_path / f"{WEIGHTS}.partial").write_bytes(b"x" * size)
    (file,) = server.client.download(finished["id"], tmp_path, WEIGHTS)
    assert file.read_bytes() == (server.home / "jobs" / finished["id"] / WEIGHTS).read_bytes()


def test_watch_reconnects_and_its_status_tells_a_lost_job_from_a_lost_server(server):
    job_id = paused_job(Store(Home(server.home))).id
    with relay_to(server.credentials.url) as relay:
        through = {"ONECARD_URL": relay.url, "ONECARD_TOKEN": server.credentials.token}
        with subprocess.Popen(
            [*ONECARD, "watch", job_id],
            env=server.environment | through,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as watch:
            for relay.down, words in ((False, "is paused"), (True, "Trying again"), (False, "is back")):
                assert any(words in line for line in watch.stdout)
            server.client.steer(job_id, "cancel")
            assert (f"{job_id} was cancelled" in watch.stdout.read(), watch.wait()) == (True, 1)
        relay.down = True
        assert server.cli("watch", job_id, **through).returncode == 3
    assert server.client.wait(job_id)["status"] == "cancelled"


def test_init_writes_a_job_from_what_the_server_or_this_machine_reads(server, project, tmp_path):
    asks = f"{{file: {project / 'asks.jsonl'}, columns: {{prompt: ask}}}}"
    arguments = "init", project / "sft.jsonl", project / "pairs.jsonl", asks, "--model=tiny", "--json", "--output"
    stages = json.loads(server.cli(*arguments, tmp_path / "a.yaml").stdout)["stages"]
    assert stages == ["sft", "reward", "ppo", "evaluate", "merge"]
    server.cli(*arguments, tmp_path / "b.yaml", ONECARD_HOME=str(tmp_path / "none"))
    assert (tmp_path / "a.yaml").read_text() == (tmp_path / "b.yaml").read_text()
    assert "onecard init '{file: " in server.cli("init", project / "asks.jsonl", "--output", tmp_path / "c").stderr


def test_metrics_are_shown_by_stage_or_exported(server, finished, tmp_path):
    steps = list(server.client.metrics(finished["id"]))
    table = csv.DictReader(server.cli("metrics", finished["id"], "--csv").stdout.splitlines())
    assert [float(row["loss"]) for row in table if row["loss"]] == [step["metrics"]["loss"] for step in steps]
    files = json.loads(server.cli("metrics", finished["id"], "--tensorboard", tmp_path, "--json").stdout)
    assert files == sorted(map(str, tmp_path.glob("*/events.out.tfevents.*")))
    assert len(files) >= 3
    lines = [line.split() for line in server.cli("metrics", finished["id"]).stdout.strip().splitlines()]
    assert lines[:2] == [["1-sft", "loss"], ["step", "1", f"{steps[0]['metrics']['loss']:.3f}"]]
    assert ["3-ppo", "loss", "reward", "kl"] in lines


def test_the_shell_completes_commands_and_job_ids(server, finished, tmp_path):
    def complete(*words, **environment):
        asked = {"COMP_WORDS": " ".join(["onecard", *words]), "COMP_CWORD": str(len(words))}
        done = server.cli(_ONECARD_COMPLETE="complete_bash", **asked, **environment)
        return (done.stdout + done.stderr).split()

    assert complete("sub") == ["submit"]
    assert complete("watch", finished["id"][:-1]) == [finished["id"]]
    assert complete("watch", "job", ONECARD_HOME=str(tmp_path)) == []


def test_jobs_status_and_logs_print_text_or_json(server, finished):
    assert "[bold]all four[/bold]" in server.cli("jobs").stdout
    assert "4-merge" in server.cli("status", finished["id"]).stdout
    assert json.loads(server.cli("status", finished["id"], "--json").stdout) == finished
    assert json.loads(server.cli("watch", finished["id"], "--json").stdout) == finished

    with (server.home / "jobs" / finished["id"] / "4-merge/log.txt").open("a") as log:
        log.write("\x1b[2J[red]\n")
    assert server.cli("logs", finished["id"], "--follow").stdout.endswith("4-merge  \\x1b[2J[red]\n")


def test_a_new_user_signs_in_and_is_remembered(server, finished, tmp_path):
    token = json.loads(server.cli("users", "grace", "--json").stdout)["token"]
    laptop = {"ONECARD_HOME": str(tmp_path / "none"), "XDG_CONFIG_HOME": str(tmp_path)}
    assert server.cli("login", server.credentials.url, "--token=wrong", **laptop).returncode == 1
    assert list(tmp_path.iterdir()) == []
    assert server.cli("login", server.credentials.url, f"--token={token}", **laptop).returncode == 0
    assert stat.S_IMODE((tmp_path / "onecard/login.json").stat().st_mode) == 0o600
    assert server.cli("watch", finished["id"], **laptop).returncode == 0
    assert "belongs to admin" in server.cli("logs", finished["id"], **laptop).stderr


def test_a_bad_job_is_one_clear_error(server, sft_data, tmp_path):
    (tmp_path / "job.yaml").write_text(f"model: tiny\nstages: [{{kind: sft, data: {sft_data}, epoch: 2}}]")
    done = server.cli("submit", tmp_path / "job.yaml")
    assert (done.returncode, done.stderr) == (1, "stage 1 (sft): unknown field 'epoch'. Did you mean 'epochs'?\n")


def test_run_needs_no_server_and_never_overwrites_its_output(server, project, tmp_path):
    job = project / "alone.yaml"
    job.write_text("model: models/tiny\nstages: [{kind: sft, data: sft.jsonl, steps: 2}]")
    arguments = "run", job, "--output", tmp_path / "out"
    done = server.cli(*arguments, "--json", ONECARD_HOME=str(tmp_path / "none"))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"result": f"{tmp_path}/out/1-sft/adapter"}
    assert (tmp_path / "out/1-sft/adapter/adapter_model.safetensors").exists()
    assert "never overwritten" in server.cli(*arguments).stderr


def test_a_stage_is_finished_early_and_its_policy_is_tried(server, sft_data):
    endless = {"model": "tiny", "stages": [{"kind": "sft", "data": sft_data, "steps": 10**6, "warmup": 0}]}
    job_id = server.client.submit(endless)["id"]
    wait_for(lambda: server.client.job(job_id)["stages"][0]["step"] > 2)
    assert "ends its training stage early" in server.cli("finish", job_id).stdout
    assert f"onecard download {job_id} 1-sft/adapter" in server.cli("watch", job_id).stdout
    (stage,) = server.client.job(job_id)["stages"]
    assert stage["step"] == stage["steps"] == stage["metrics"]["finished_at_step"]
    assert "in no training stage" in server.cli("finish", job_id).stderr

    assert f"1-sft {stage['step']} best, newest" in " ".join(server.cli("checkpoints", job_id).stdout.split())
    tried = server.cli(
        "try", job_id, "Why [bold]?", "--checkpoint=best", "--stage=1", "--replies=2", "--max-new-tokens=3", "--json"
    )
    assert [row["prompt"] for row in json.loads(tried.stdout)] == ["Why [bold]?"] * 2
