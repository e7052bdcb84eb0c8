"""The manual's examples as they are written, but on the tests' server and its tiny model."""

import re
import shutil
import subprocess

import pytest
import yaml

from tests.manual import blocks, commands
from tests.service.harness import write_rows

HUB_MODEL = re.compile(r"distilbert/distilgpt2|lmsys/vicuna-7b-v1\.5|Qwen/Qwen2\.5-7B-Instruct")


@pytest.fixture
def reader(server, project, tmp_path, monkeypatch):
    """In a folder with the files that the examples name."""
    shutil.copy(project / "sft.jsonl", tmp_path / "instructions.jsonl")
    shutil.copy(project / "pairs.jsonl", tmp_path / "comparisons.jsonl")
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Name {number} fruits."} for number in range(30)])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONECARD_URL", server.credentials.url)
    monkeypatch.setenv("ONECARD_TOKEN", server.credentials.token)
    return tmp_path


def test_the_first_job_is_written_and_planned(server, reader):
    for arguments in commands("docs/first-job.md"):
        if arguments[0] in ("init", "plan"):
            done = server.cli(*(HUB_MODEL.sub("tiny", word) for word in arguments))
            assert done.returncode == 0, done.stdout + done.stderr
    (shown,) = blocks("docs/first-job.md", "yaml")
    assert yaml.safe_load((reader / "job.yaml").read_text()) == yaml.safe_load(HUB_MODEL.sub("tiny", shown))


def test_the_python_client_trains_and_downloads(reader, capsys):
    (example,) = blocks("docs/cli.md", "python")
    exec(HUB_MODEL.sub("tiny", example), {})
    assert capsys.readouterr().out.startswith("succeeded [")
    assert (reader / "trained/1-sft/adapter/adapter_model.safetensors").exists()


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
@pytest.mark.parametrize(("page", "ending"), [("README.md", '"owner":"admin"'), ("docs/api.md", '"succeeded".*true')])
def test_curl_submits_a_job(server, reader, page, ending):
    """It is the Python example's job, whose stage is reused."""
    script = HUB_MODEL.sub("tiny", "".join(blocks(page, "sh"))).replace("http://127.0.0.1:8000", "$ONECARD_URL")
    script = script.replace("~/.local/share/onecard", str(server.home))
    done = subprocess.run(
        ["bash", "-ec", f"export no_proxy='*'\n{script}"], capture_output=True, text=True, timeout=300
    )
    assert re.search(ending, done.stdout, re.DOTALL), done.stdout + done.stderr


def test_the_artifacts_load_with_stock_libraries(server, project, finished, monkeypatch):
    monkeypatch.chdir(server.home / "jobs" / finished["id"])
    (example,) = blocks("docs/jobs.md", "python")
    exec(HUB_MODEL.sub(str(project / "models/tiny"), example).replace("5-merge", "4-merge"), names := {})
    scores = names["reward_model"](names["tokenizer"]("Yes.", return_tensors="pt").input_ids).logits + names["offset"]
    assert scores.isfinite().tolist() == [[True]]
