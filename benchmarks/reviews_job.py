"""The reviews job, from a folder with its `job.yaml` and its data."""

from pathlib import Path

import yaml
from huggingface_hub import snapshot_download


def fetched(model: str) -> str:
    return snapshot_download(model, allow_patterns=["*.json", "model.safetensors", "*.txt"])


def reviews_job(data: Path) -> dict:
    job = yaml.safe_load((data / "job.yaml").read_text())
    for stage in job["stages"]:
        stage |= {key: data.resolve() / stage[key] for key in stage.keys() & {"data", "eval_data"}}
    return job | {"model": fetched(job["model"])}
