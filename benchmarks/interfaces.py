"""Times what people wait for at the command line: `--help`, `jobs`, and the check of a large dataset.

python -m benchmarks.interfaces --megabytes 50 500
"""

import argparse
import compileall
import json
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil

import onecard.client
from onecard.store.home import Home
from onecard.store.store import Store
from tests.service.harness import ONECARD, Server, sft_job
from tests.service.in_process import paused_job
from tests.tiny import save_tiny_model

RUNS = 20
JOBS = 100
POLL_SECONDS = 0.05
MB = 10**6


def time_command(server: Server, *arguments: str) -> str:
    seconds = []
    for _ in range(RUNS):
        started = time.perf_counter()
        server.cli(*arguments).check_returncode()
        seconds.append(time.perf_counter() - started)
    return f"onecard {' '.join(arguments)}: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s"


def write_dataset(file: Path, size: int) -> int:
    """Prompts and replies of about 550 bytes a row, as in GSM8K. Returns the number of rows."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 8))) for _ in range(5000)]

    def text() -> str:
        return " ".join(rng.choices(words, k=rng.randint(10, 77)))

    lines = cycle([json.dumps({"prompt": text(), "response": text()}).encode() + b"\n" for _ in range(10_000)])
    rows = 0
    with file.open("wb") as stream:
        while size > 0:
            size -= stream.write(next(lines))
            rows += 1
    return rows


def server_bytes(server: Server) -> int:
    """Resident, in `serve`, the API, the worker and the check. What they share is counted in each."""
    total, serve = 0, psutil.Process(server.process.pid)
    for process in (serve, *serve.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def time_check(server: Server, folder: Path, megabytes: int, job_id: str) -> str:
    """`onecard init` uploads the file and waits for its check, while this process polls a job."""
    file, job = folder / f"{megabytes}.jsonl", folder / f"{megabytes}.yaml"
    rows = write_dataset(file, megabytes * MB)
    polls, checking, started = [], [], time.perf_counter()
    command = [*ONECARD, "init", file, "--output", job]
    with subprocess.Popen(
        command, env=server.environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as upload:
        while upload.poll() is None:
            asked = time.perf_counter()
            server.client.job(job_id)
            polls.append(1000 * (time.perf_counter() - asked))
            size = server_bytes(server)
            if any(Home(server.home).incoming.iterdir()):
                checking.append(size)
            time.sleep(POLL_SECONDS)
    seconds = time.perf_counter() - started
    assert f"{rows:,} rows" in job.read_text()
    cuts = statistics.quantiles(polls, n=100, method="inclusive")
    return (
        f"{megabytes} MB, {rows:,} rows: {seconds:.1f} s ({megabytes / seconds:.1f} MB/s); "
        f"server peak {max(checking) / MB:.0f} MB; "
        f"{len(polls)} polls: median {cuts[49]:.0f} ms, p99 {cuts[98]:.0f} ms, slowest {max(polls):.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[50, 500])
    sizes = parser.parse_args().megabytes
    compileall.compile_dir(onecard.client.__path__[0], quiet=1)  # As an install does.
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), f"--models={folder}") as server:
        store = Store(Home(server.home))
        jobs = [paused_job(store).id for _ in range(JOBS)]
        print(time_command(server, "--help"))
        print(time_command(server, "jobs"))
        save_tiny_model(Path(folder, "tiny"))
        write_dataset(small := Path(folder, "small.jsonl"), 10_000)
        server.client.plan(sft_job(server.client.upload(small)["id"]))
        print(f"The idle server, with torch loaded for its checks: {server_bytes(server) / MB:.0f} MB")
        for megabytes in sizes:
            print(time_check(server, Path(folder), megabytes, jobs[0]), flush=True)


if __name__ == "__main__":
    main()
