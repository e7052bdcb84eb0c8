"""`onecard try`: one prompt through a job's policy, before and after, as a small `evaluate` job."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypedDict

from onecard.client.errors import ClientError
from onecard.client.records import Job

if TYPE_CHECKING:
    from onecard.client.api import Client

REPLIES = "1-evaluate/report/replies.jsonl"
_AS_IN_TRAINING = "model", "revision", "base", "quantization", "double_quantization", "precision"


class Policy(TypedDict):
    job: str
    stage: int | None
    checkpoint: str | None


def submit_prompt(client: "Client", policy: Policy, prompt: str, **settings: object) -> Job:
    """It samples as the job's last PPO or GRPO stage did, but for `settings` of the `evaluate` stage."""
    job = client.job(job_id := policy["job"])
    if (spec := job["spec"]) is None:
        raise ClientError(f"{job_id} belongs to {job['owner']}. Ask them to share it.")
    with TemporaryDirectory() as folder:
        file = Path(folder, "try.jsonl")
        file.write_text(json.dumps({"prompt": prompt}))
        data = client.upload(file)["id"]
    so_far = spec["stages"][: policy["stage"]]
    last: dict[str, Any] = next((one for one in reversed(so_far) if one["kind"] in ("ppo", "grpo")), {})
    stage: dict[str, object] = {"kind": "evaluate", "policy": policy, "data": data}
    stage |= {name: last.get(name) for name in ("max_new_tokens", "temperature")}
    stage |= {name: value for name, value in settings.items() if value is not None}
    trying = {name: spec[name] for name in _AS_IN_TRAINING} | {"name": f"try {job_id}", "stages": [stage]}
    return client.submit(trying, trial=job["trial"])


def replies_of(client: "Client", job_id: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in b"".join(client.read_artifact(job_id, REPLIES)).splitlines()]
