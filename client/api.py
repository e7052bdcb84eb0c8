"""The Python client: one method for each route. Lists are iterators, which fetch page after page."""

import io
import json
import ssl
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self, cast
from urllib.parse import quote

import httpx

from onecard.client.credentials import Credentials, find_credentials
from onecard.client.download import download
from onecard.client.errors import ClientError, Refused, Unreachable
from onecard.client.patience import POLL_SECONDS, Tell, patiently, silently
from onecard.client.records import (
    ENDED,
    Artifact,
    Checkpoint,
    Dataset,
    Delivery,
    Event,
    Forecast,
    Gpu,
    Job,
    LogLine,
    Queue,
    Reservation,
    Sample,
    User,
    Webhook,
)
from onecard.client.transfers import Moved
from onecard.client.usage import Usage

PAGE_SIZE = 1000
UPLOAD_BYTES = 2**30
"""The server's limit. httpx would send the whole of a larger file before it read the refusal."""
TIMEOUT = httpx.Timeout(60, connect=10)
CHECK_TIMEOUT = httpx.Timeout(60, connect=10, read=None)
"""The server limits how long a check runs, but the request may first wait behind others."""
LOOPBACK = ("127.0.0.1", "::1", "localhost")


class Client:
    def __init__(self, credentials: Credentials | None = None, *, timeout: float | httpx.Timeout = TIMEOUT) -> None:
        credentials = credentials or find_credentials()
        self.url, token = credentials.url, credentials.token.strip()
        if not (token and token.isascii() and token.isprintable()):
            raise ClientError("That is not a token: it is empty, or holds characters that no token has. Copy it again.")
        self._http = httpx.Client(
            base_url=(url := _parse_url(self.url)),
            headers={"Authorization": f"Bearer {token}"},
            timeout=timeout,
            # Loading the authorities takes longer than a request, and plain HTTP needs none.
            verify=url.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            # A proxy cannot reach this machine's loopback, and would be handed the token.
            trust_env=url.host not in LOOPBACK,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def upload(self, path: Path | str, columns: Mapping[str, str] | None = None, *, moved: Moved = silently) -> Dataset:
        if Path(path).stat().st_size > UPLOAD_BYTES:
            raise ClientError(f"{path} has over {UPLOAD_BYTES // 2**30} GiB. Split it: a stage can read many files.")
        with _Counted(path, moved) as file:
            form = {"data": {"columns": json.dumps(dict(columns or {}))}, "files": {"file": (Path(path).name, file)}}
            return cast(Dataset, self._json("POST", "/v1/datasets", timeout=CHECK_TIMEOUT, **form))

    def dataset(self, dataset_id: str) -> Dataset:
        return cast(Dataset, self._json("GET", _dataset_path(dataset_id)))

    def import_dataset(self, request: Mapping[str, object]) -> Dataset:
        """A split of a Hub dataset, such as `{"hub": "openai/gsm8k", "subset": "main"}`."""
        return cast(Dataset, self._json("POST", "/v1/datasets/hub", json=dict(request), timeout=CHECK_TIMEOUT))

    def plan(self, job: object, *, memory: int | None = None, measure: bool = False) -> Forecast:
        """Queues nothing. With `memory`, the answer is for a GPU with that many bytes. `measure` reads the data."""
        query = {"measure": measure} | ({} if memory is None else {"memory": memory})
        return cast(Forecast, self._json("POST", "/v1/plans", json=job, params=query, timeout=CHECK_TIMEOUT))

    def submit(
        self,
        job: object,
        *,
        idempotency_key: str | None = None,
        trial: bool = False,
        reuse: bool = True,
        priority: int = 0,
    ) -> Job:
        """`job` names its datasets by id."""
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else {}
        query = {"trial": trial, "reuse": reuse, "priority": priority}
        return cast(Job, self._json("POST", "/v1/jobs", json=job, params=query, headers=headers, timeout=CHECK_TIMEOUT))

    def job(self, job_id: str) -> Job:
        return cast(Job, self._json("GET", _job_path(job_id)))

    def jobs(self, most: int | None = None) -> Iterator[Job]:
        """Newest first."""
        return islice(self._list("/v1/jobs", limit=most and min(most, PAGE_SIZE)), most)

    def follow(self, job_id: str, *, tell: Tell = silently) -> Iterator[Job]:
        """The job twice a second, through pauses and restarts of the server. The last one has ended."""
        while (job := patiently(lambda: self.job(job_id), tell))["status"] not in ENDED:
            yield job
            time.sleep(POLL_SECONDS)
        yield job

    def wait(self, job_id: str) -> Job:
        """Until it has succeeded, failed or been cancelled."""
        return deque(self.follow(job_id), maxlen=1).pop()

    def steer(self, job_id: str, action: Literal["pause", "resume", "cancel", "finish"]) -> Job:
        return cast(Job, self._json("POST", _job_path(job_id, action)))

    def cancel(self, job_ids: Sequence[str]) -> list[str]:
        """Returns those that had not ended."""
        return cast(list[str], self._json("POST", "/v1/queue/cancel", json={"jobs": job_ids})["cancelled"])

    def cancel_all(self) -> list[str]:
        """Of your own."""
        return cast(list[str], self._json("POST", "/v1/queue/cancel", json={"all": True})["cancelled"])

    def queue(self) -> Queue:
        """With all pages of its `data`."""
        page = self._json("GET", "/v1/queue", params={"limit": PAGE_SIZE})
        if page.pop("has_more"):
            page["data"] += self._list("/v1/queue", after=page["data"][-1]["id"])
        return cast(Queue, page)

    def reorder(self, job_ids: Sequence[str]) -> None:
        self._send("POST", "/v1/queue/order", json={"jobs": job_ids})

    def set_priority(self, job_id: str, priority: int) -> Job:
        return cast(Job, self._json("PUT", _job_path(job_id, "priority"), json={"priority": priority}))

    def drain(self) -> None:
        self._send("PUT", "/v1/queue/drain")

    def undrain(self) -> None:
        self._delete("/v1/queue/drain")

    def reserve(self, size: int, seconds: float, card: str | None = None) -> Reservation:
        """It is `ready` later, in `gpu()`."""
        asked = {"bytes": size, "seconds": seconds, "card": card}
        return cast(Reservation, self._json("POST", "/v1/reservations", json=asked))

    def release(self, reservation_id: str) -> None:
        self._delete(f"/v1/reservations/{quote(reservation_id, safe='')}")

    def events(self, job_id: str, *types: str, after: int | None = None) -> Iterator[Event]:
        return self._list(_job_path(job_id, "events"), after=after, type=types)

    def metrics(self, job_id: str, stage: str | None = None) -> Iterator[Event]:
        return self._list(_job_path(job_id, "metrics"), stage=stage)

    def export_metrics(self, job_id: str, form: Literal["metrics.csv", "tensorboard.zip"]) -> Iterator[bytes]:
        with self._open("GET", _job_path(job_id, form)) as response:
            yield from response.iter_bytes()

    def samples(self, job_id: str, stage: str | None = None) -> Iterator[Sample]:
        return self._list(_job_path(job_id, "samples"), stage=stage)

    def logs(self, job_id: str, *, after: str | None = None) -> Iterator[LogLine]:
        return self._list(_job_path(job_id, "logs"), after=after)

    def checkpoints(self, job_id: str) -> Iterator[Checkpoint]:
        return self._list(_job_path(job_id, "checkpoints"))

    def artifacts(self, job_id: str) -> Iterator[Artifact]:
        return self._list(_job_path(job_id, "artifacts"), cursor="path")

    def read_artifact(self, job_id: str, path: str, *, start: int = 0) -> Iterator[bytes]:
        headers = {"Range": f"bytes={start}-"} if start else {}
        with self._open("GET", _job_path(job_id, "artifacts", *path.split("/")), headers=headers) as response:
            yield from response.iter_bytes()

    def download(
        self, job_id: str, output: Path | str, under: str = "", *, moved: Moved = silently, tell: Tell = silently
    ) -> list[Path]:
        """Copy the artifacts at or below `under` into `output`, by their paths in the job, and check them.

        A file that was cut off carries on, one that is there is not fetched again, and none is overwritten.
        """
        return download(self, job_id, Path(output), under, moved, tell)

    def usage(self) -> Usage:
        """With all pages of its `data`."""
        totals = self._json("GET", "/v1/usage", params={"limit": 1})
        return Usage(
            free_bytes=totals["free_bytes"], bytes_by_owner=totals["bytes_by_owner"], data=list(self._list("/v1/usage"))
        )

    def delete_job(self, job_id: str) -> None:
        self._delete(_job_path(job_id))

    def delete_merged(self, job_id: str) -> None:
        """The job's merged models. Its adapters stay."""
        self._delete(_job_path(job_id, "merged"))

    def delete_dataset(self, dataset_id: str) -> None:
        self._delete(_dataset_path(dataset_id))

    def gpu(self, card: str | None = None) -> Gpu:
        """Of several, the one with this id, or else the first."""
        return cast(Gpu, self._json("GET", "/v1/gpu", params={"card": card} if card else {}))

    def gpus(self) -> Iterator[Gpu]:
        return self._list("/v1/gpus")

    def add_user(self, name: str, *, admin: bool = False) -> User:
        return cast(User, self._json("POST", "/v1/users", json={"name": name, "admin": admin}))

    def users(self) -> Iterator[User]:
        return self._list("/v1/users", cursor="name")

    def me(self) -> User:
        return cast(User, self._json("GET", "/v1/me"))

    def rotate(self, name: str) -> User:
        return cast(User, self._json("POST", f"{_user_path(name)}/token"))

    def revoke(self, name: str) -> User:
        return cast(User, self._json("DELETE", f"{_user_path(name)}/token"))

    def set_limits(self, name: str, **limits: int | None) -> User:
        """`max_jobs` and `max_disk_bytes`. None is the default."""
        return cast(User, self._json("PATCH", _user_path(name), json=limits))

    def readers(self, job_id: str) -> list[str]:
        return cast(list[str], self._json("GET", _job_path(job_id, "readers"))["readers"])

    def set_readers(self, job_id: str, names: Iterable[str]) -> list[str]:
        """`*` is everyone."""
        return cast(list[str], self._json("PUT", _job_path(job_id, "readers"), json={"readers": [*names]})["readers"])

    def webhook(self) -> Webhook:
        return cast(Webhook, self._json("GET", "/v1/webhook"))

    def set_webhook(self, url: str) -> Webhook:
        return cast(Webhook, self._json("PUT", "/v1/webhook", json={"url": url}))

    def test_webhook(self) -> Delivery:
        return cast(Delivery, self._json("POST", "/v1/webhook/test"))

    def remove_webhook(self) -> None:
        self._delete("/v1/webhook")

    def _list(self, path: str, *, cursor: str = "id", **filters: Any) -> Iterator[Any]:
        query = {"limit": PAGE_SIZE} | {name: value for name, value in filters.items() if value}
        while True:
            page = self._json("GET", path, params=query)
            yield from page["data"]
            if not page["has_more"]:
                return
            query["after"] = page["data"][-1][cursor]

    def _delete(self, path: str) -> None:
        self._send("DELETE", path)

    def _send(self, method: str, path: str, **options: Any) -> None:
        with self._open(method, path, **options):
            pass

    def _json(self, method: str, path: str, **options: Any) -> Any:
        with self._open(method, path, **options) as response:
            if response.headers.get("content-type") != "application/json":
                raise ClientError(f"{self.url} does not answer like a onecard server. Check the URL.")
            return json.loads(response.read())

    @contextmanager
    def _open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if response.headers.get("content-type") == "application/problem+json":
                    raise Refused(json.loads(response.read())["detail"], response.status_code)
                if not response.is_success:
                    raise Unreachable(f"{self.url} answered {response.status_code}, and not as onecard does.")
                yield response
        except httpx.TransportError as error:
            raise Unreachable(f"Cannot reach {self.url}: {error}. Is `onecard serve` running there?") from error


class _Counted(io.FileIO):
    """A file that says how much of it has been read."""

    def __init__(self, path: Path | str, moved: Moved) -> None:
        super().__init__(path)
        self._moved, self._size = moved, Path(path).stat().st_size

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        self._moved(self.tell(), self._size)
        return chunk


def _parse_url(text: str) -> httpx.URL:
    advice = f"{text!r} is not a server's URL. Write it like http://127.0.0.1:8000."
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise ClientError(advice) from None
    if url.scheme not in ("http", "https") or not url.host:
        raise ClientError(advice)
    return url


def _job_path(*parts: str) -> str:
    if not all(part.strip(".") for part in parts):
        raise ClientError(f"{'/'.join(parts)!r} names no job. `onecard jobs` lists them.")
    return "/v1/jobs/" + "/".join(quote(part, safe="") for part in parts)


def _dataset_path(dataset_id: str) -> str:
    return f"/v1/datasets/{quote(dataset_id, safe='')}"


def _user_path(name: str) -> str:
    if not name.strip("."):
        raise ClientError(f"{name!r} names no user. `onecard users` lists them.")
    return f"/v1/users/{quote(name, safe='')}"
