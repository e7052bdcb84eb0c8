"""Times a real server with a long history: status polls while a job trains, and submissions to an idle card.

python -m benchmarks.service
"""

import argparse
import http.client
import json
import random
import secrets
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from sqlalchemy import insert, select

from onecard.store.home import Home
from onecard.store.store import Store
from onecard.store.tables import EventRow, JobRow, StageRow
from tests.service.harness import Server, wait_for, write_rows
from tests.tiny import save_tiny_model
from tests.workbench import conversations

QUEUED = 4
SETTLING_SECONDS = 10
"""A server imports torch for its checks as it starts."""
SEEDS = count()


def sft(data: str, steps: int) -> dict:
    """No two are alike, or one would reuse the other."""
    return {"model": "tiny", "stages": [{"kind": "sft", "data": data, "steps": steps, "seed": next(SEEDS)}]}


def repeat_in_history(store: Store, job_id: str, times: int) -> None:
    """Copies of a job that has ended, each with its rows and its files."""
    ids = [f"job-{secrets.token_hex(5)}" for _ in range(times)]
    tables = [(JobRow, "id", "number"), (StageRow, "job_id", "recipe"), (EventRow, "job_id", "id")]
    with store.jobs.database.write.begin() as session:
        for table, key, own in tables:
            rows = session.execute(select(table.__table__).filter_by(**{key: job_id})).mappings().all()
            session.execute(insert(table.__table__), [{**row, key: id, own: None} for id in ids for row in rows])
    for id in ids:
        shutil.copytree(store.home.job(job_id), store.home.job(id), copy_function=lambda _, copy: Path(copy).touch())


def time_submission(server: Server, data: str) -> tuple[float, float]:
    """Seconds until the stage's process starts: from sending the job, and from the answer."""
    sent = time.time()
    job = server.client.submit(sft(data, 2))
    answered = time.time()
    log = Home(server.home).stage(job["id"], "1-sft").log
    wait_for(lambda: log.exists() and server.process_of("onecard.pipeline.run_stage"))
    started = time.time()  # Late by up to one look, so never too early.
    wait_for(lambda: server.client.job(job["id"])["status"] == "succeeded")
    return started - sent, started - answered


def poll(server: Server, job_id: str, every: float, seconds: float) -> list[float]:
    """One client's waits. Each counts from when the poll was due, so a slow answer cannot hide the ones behind it."""
    connection = http.client.HTTPConnection(server.credentials.url.removeprefix("http://"))
    headers = {"Authorization": f"Bearer {server.credentials.token}"}
    waits, due = [], time.monotonic() + random.uniform(0, every)
    end = due + seconds
    while due < end:
        time.sleep(max(0, due - time.monotonic()))
        connection.request("GET", f"/v1/jobs/{job_id}", headers=headers)
        assert json.loads(connection.getresponse().read())["id"] == job_id
        waits.append(time.monotonic() - due)
        due = due + every if every else time.monotonic()
    return waits


def time_polls(server: Server, jobs: list[str], clients: int, every: float, seconds: float) -> str:
    api = server.process_of("onecard.server")
    before = sum(api.cpu_times()[:2])
    with ThreadPoolExecutor(clients) as pool:
        each = pool.map(lambda number: poll(server, jobs[number % len(jobs)], every, seconds), range(clients))
        waits = [1000 * wait for own in each for wait in own]
    centiles = statistics.quantiles(waits, n=100)
    figures = ", ".join(f"p{centile} {centiles[centile - 1]:.1f} ms" for centile in (50, 95, 99))
    cost = 1000 * (sum(api.cpu_times()[:2]) - before) / len(waits)
    return f"{len(waits) / seconds:.0f} a second, {figures}, {cost:.1f} ms of the API's CPU each"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--history", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--submissions", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_tiny_model(folder / "models" / "tiny")
        server = Server(folder, f"--models={folder / 'models'}")
        del server.environment["OMP_NUM_THREADS"]  # The job trains on every core.
        with server:
            client = server.client
            data = client.upload(write_rows(folder / "rows.jsonl", conversations()))["id"]
            time.sleep(SETTLING_SECONDS)
            print(
                "The first submission after a start: {:.2f} s from sending, {:.2f} s from the answer".format(
                    *time_submission(server, data)
                )
            )
            store = Store(Home(server.home))
            repeat_in_history(store, next(iter(client.jobs()))["id"], arguments.history)
            store.quotas.require_room("admin")  # As the submissions of a real history would have, one by one.
            for _ in range(arguments.submissions):
                print(
                    "A later one: {:.2f} s from sending, {:.2f} s from the answer".format(
                        *time_submission(server, data)
                    )
                )
            jobs = [client.submit(sft(data, 100_000))["id"] for _ in range(1 + QUEUED)]
            wait_for(lambda: client.job(jobs[0])["stages"][0]["step"])
            for words, every in (("each once a second", 1), ("with no pause", 0)):
                figures = time_polls(server, jobs, arguments.clients, every, arguments.seconds if every else 10)
                print(f"{arguments.clients} clients, {words}: {figures}")
            assert client.job(jobs[0])["status"] == "running"


if __name__ == "__main__":
    main()
