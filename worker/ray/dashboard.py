"""All that is asked of Ray, through the HTTP interface of its dashboard. Each call raises CardLost if it fails."""

import os
import secrets
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal
from urllib.parse import urlsplit

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient
from ray.util.state import list_nodes
from ray.util.state.exception import RayStateApiException

from onecard.pipeline.errors import JobError
from onecard.worker.launcher import CardLost
from onecard.worker.ray.exchange import Desk

ANSWER_SECONDS = 10
MOST_NODES = 10_000
CPU_SLOT = "onecard_cpu"
"""A custom resource. In a cluster with no GPU, each unit of it stands in for a card."""


@dataclass(frozen=True, kw_only=True)
class RayNode:
    id: str
    name: str
    gpus: int
    cpu_slots: int
    cpus: int


class _Client(JobSubmissionClient):
    def _do_request(self, *request: Any, **options: Any) -> Any:
        """Ray's own waits for ever."""
        options["timeout"] = ANSWER_SECONDS
        return super()._do_request(*request, **options)


class Dashboard:
    def __init__(self, address: str) -> None:
        parts = urlsplit(address)
        # A password in it would show in every job's `waiting_for`.
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise JobError("--ray takes the address of Ray's dashboard, with no login, such as http://10.0.0.5:8265.")
        self.address = address
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(name, None)  # Ray's clients would go there instead.

    def nodes(self) -> list[RayNode]:
        """The live ones."""
        with self._asking():
            # Given a filter, Ray takes what it has left out for missing, and raises.
            found = list_nodes(self.address, limit=MOST_NODES, timeout=ANSWER_SECONDS)
        return [
            RayNode(
                id=node.node_id,
                name=node.node_name,
                gpus=int(node.resources_total.get("GPU", 0)),
                cpu_slots=int(node.resources_total.get(CPU_SLOT, 0)),
                cpus=int(node.resources_total.get("CPU", 0)),
            )
            for node in found
            if node.state == "ALIVE"
        ]

    def submit(self, program: Literal["gauge", "stage"], desk: Desk, node: RayNode, *, gpus: int = 0) -> str:
        """Returns Ray's id for the job. Nothing of this process's environment goes with it."""
        with self._asking():
            return self._client.submit_job(
                submission_id=f"onecard-{program}-{secrets.token_hex(6)}",
                entrypoint=shlex.join(
                    [sys.executable, "-P", "-m", "onecard.worker.ray.on_node", program, str(desk.path)]
                ),
                entrypoint_num_gpus=gpus,
                entrypoint_label_selector={"ray.io/node-id": node.id},
            )

    def last_words(self, job: str) -> str | None:
        """None while the job is pending or running."""
        with self._asking():
            try:
                info = self._client.get_job_info(job)
            except RuntimeError as error:
                if "status code 404" not in str(error):
                    raise
                return "Ray has forgotten it."
        return (info.message or "").strip().rpartition("\n")[2] or info.status if info.status.is_terminal() else None

    def stop(self, job: str) -> None:
        with self._asking():
            self._client.stop_job(job)

    @cached_property
    def _client(self) -> _Client:
        return _Client(self.address)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:
            raise CardLost(
                f"Ray at {self.address} does not let this server in. "
                "Start `onecard serve` with the cluster's RAY_AUTH_MODE and token."
            ) from error
        except (OSError, RuntimeError, RayStateApiException) as error:
            raise CardLost(
                f"Ray cannot be reached at {self.address} ({type(error).__name__}). Check its head node."
            ) from error
