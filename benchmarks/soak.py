"""Kills a real server's processes at random moments, while uploads and submissions go on, and then audits its home.

python -m benchmarks.soak --kills 200
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

from benchmarks.soak_audit import Acknowledged, audit
from onecard.client.api import Client
from onecard.client.credentials import local_credentials
from onecard.client.errors import Unreachable
from onecard.client.records import ENDED
from onecard.pipeline.protocol import StageFolder
from onecard.worker.runner import MOST_CRASHES
from tests.service.harness import ONECARD, is_gone, wait_for, write_rows
from tests.tiny import save_tiny_model
from tests.workbench import conversations, pairs, prompts

TARGETS = {"stage": 28, "worker": 17, "api": 35, "serve": 7, "all": 13}
MOMENTS = {"any": 55, "step": 28, "checkpoint": 17}
"""Left to chance, nearly every kill would land in a stage's imports. So many wait for it to train."""
WORDS = {"stage": "onecard.pipeline.run_stage", "worker": "onecard.worker", "api": "onecard.server", "serve": "serve"}
JOBS = [
    [{"kind": "sft", "steps": 300, "batch_size": 3, "checkpoint_every": 4}, {"kind": "merge"}],
    [
        {"kind": "reward", "steps": 200, "batch_size": 3, "checkpoint_every": 3},
        {"kind": "ppo", "steps": 80, "batch_size": 4, "max_new_tokens": 4, "checkpoint_every": 2},
    ],
    [{"kind": "sft", "steps": 500, "batch_size": 2, "checkpoint_every": 5, "seed": 1}],
]
ROWS = {"sft": conversations(), "reward": pairs(), "ppo": prompts()}
PATIENCE_SECONDS = 900
UPLOAD_SECONDS = 20


class Site:
    """A home, and its `serve`, which is started again as systemd would."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.home = folder, folder / "home"
        save_tiny_model(folder / "models" / "tiny")
        self.start()

    def start(self) -> None:
        options = [f"--home={self.home}", "--port=0", f"--models={self.folder / 'models'}", "--disk-floor=0"]
        environment = os.environ | {"SOAK": str(self.folder), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        with (self.folder / "serve.log").open("a") as log:
            self.serve = subprocess.Popen([*ONECARD, "serve", *options], env=environment, stdout=log, stderr=log)

    def processes(self, part: str | None = None) -> list[psutil.Process]:
        """Those that this soak started, orphans too; oldest first."""
        ours = [
            process
            for process in psutil.process_iter(["environ", "cmdline", "create_time"])
            if (process.info["environ"] or {}).get("SOAK") == str(self.folder)
            and (part is None or WORDS[part] in (process.info["cmdline"] or ()))
        ]
        return sorted(ours, key=lambda process: process.info["create_time"])

    def kill(self, target: str) -> bool:
        assert self.serve.poll() is None, "serve has exited by itself"
        assert sum(not is_gone(stage) for stage in self.processes("stage")) <= 1, "two stages are running"
        victims = self.processes(None if target == "all" else target)
        for process in victims:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if target in ("serve", "all"):
            self.serve.kill()
            self.serve.wait()
            self.start()
        return bool(victims)

    def ask(self, request: Callable[[Client], object]):
        """As a patient client does: again and again, until there is an answer."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if credentials := local_credentials(self.home):
                with suppress(Unreachable), Client(credentials) as client:
                    return request(client)
            time.sleep(0.3)
        raise TimeoutError("The server does not answer.")

    def unfinished(self) -> int:
        return self.ask(lambda client: sum(job["status"] not in ENDED for job in client.jobs()))

    def latest_stage(self) -> StageFolder | None:
        orders = self.home.glob("jobs/*/*/order.json")
        return max(map(StageFolder, (order.parent for order in orders)), key=_ordered_at, default=None)


def _ordered_at(stage: StageFolder) -> float:
    return (stage.path / "order.json").stat().st_mtime


def phase_of(stage: StageFolder | None, since: float = 0) -> str:
    """Of the stage's latest process, by its files. `saved` is training with a checkpoint made after `since`."""
    if stage is None or stage.read_result():
        return "between stages"
    since = max(since, _ordered_at(stage))

    def touched(*paths: Path) -> bool:
        with suppress(FileNotFoundError):
            return any(path.stat().st_mtime > since for path in paths if path.exists())
        return False

    if touched(stage.path / "checkpoint.partial"):
        return "checkpoint"
    if touched(stage.path / "model.partial", stage.path / "probe.json", *stage.path.glob("adapter.partial/*.json")):
        return "output"
    return "saved" if touched(stage.checkpoints) else "start"


class Killer:
    def __init__(self, site: Site, seed: int) -> None:
        self._site, self._random = site, random.Random(seed)
        self._killed_at = 0.0
        self._crashes = 0
        self._outputs_hit: set[StageFolder | None] = set()
        self.tally: Counter[tuple[str, str]] = Counter()

    def strike(self) -> None:
        target, moment = (self._random.choices(*zip(*odds.items(), strict=True))[0] for odds in (TARGETS, MOMENTS))
        self._await(moment, self._random.random())
        if target == "stage" and self._crashes >= MOST_CRASHES - 2:
            target = "worker"  # Or the job would rightly fail, as one that keeps crashing.
        phase = phase_of(self._site.latest_stage())
        if self._site.kill(target):
            self.tally[target, "step" if phase == "saved" else phase] += 1
            self._crashes += target == "stage"
            self._killed_at = self._killed_at if target == "api" else time.time()

    def _await(self, moment: str, chance: float) -> None:
        if moment == "any":
            return time.sleep(0.1 + 2 * chance)
        wait_for(self._training_or_output, PATIENCE_SECONDS)
        stage = self._site.latest_stage()
        if phase_of(stage) == "output":
            return self._outputs_hit.add(stage)
        self._crashes = 0
        time.sleep(0.3 * chance)
        deadline = time.monotonic() + 1
        while moment == "checkpoint" and time.monotonic() < deadline and phase_of(stage) != "checkpoint":
            time.sleep(0.001)
        return None

    def _training_or_output(self) -> bool:
        phase = phase_of(stage := self._site.latest_stage(), self._killed_at)
        return phase == "saved" or (phase == "output" and stage not in self._outputs_hit)


def upload(site: Site, name: str, rows: list[dict], acknowledged: Acknowledged) -> str:
    file = write_rows(site.folder / f"{name}.jsonl", rows)
    dataset_id = site.ask(lambda client: client.upload(file))["id"]
    acknowledged.datasets[dataset_id] = file
    return dataset_id


def keep_uploading(site: Site, acknowledged: Acknowledged, done: threading.Event) -> None:
    for number in count():
        if done.wait(UPLOAD_SECONDS):
            return
        upload(site, f"extra-{number}", conversations(seed=number), acknowledged)


def keep_submitting(site: Site, acknowledged: Acknowledged, done: threading.Event) -> None:
    """So that one job waits behind the one that runs, and each of JOBS is run at least once."""
    data = {kind: {"data": upload(site, kind, rows, acknowledged)} for kind, rows in ROWS.items()}
    while (number := len(acknowledged.jobs)) < len(JOBS) or not done.wait(2):
        if number < len(JOBS) or site.unfinished() < 2:
            stages = [stage | data.get(stage["kind"], {}) for stage in JOBS[number % len(JOBS)]]
            job = {"name": f"kind {number % len(JOBS)}", "model": "tiny", "stages": stages}
            acknowledged.jobs.append(
                site.ask(lambda client, j=job, n=number: client.submit(j, idempotency_key=f"{n}", reuse=False))["id"]
            )


def soak(site: Site, kills: int, seed: int) -> list[str]:
    """Returns the faults that it found."""
    acknowledged, done, killer = Acknowledged(), threading.Event(), Killer(site, seed)
    with ThreadPoolExecutor() as pool:
        users = [pool.submit(work, site, acknowledged, done) for work in (keep_uploading, keep_submitting)]
        began = time.monotonic()
        try:
            while killer.tally.total() < kills and not any(user.done() for user in users):
                killer.strike()
                print(f"{killer.tally.total()} kills, {len(acknowledged.jobs)} jobs", end="\r", file=sys.stderr)
        finally:
            done.set()
        seconds = time.monotonic() - began
        for user in users:
            user.result()
    wait_for(lambda: time.sleep(1) or not site.unfinished(), PATIENCE_SECONDS)

    jobs, uploads = len(acknowledged.jobs), len(acknowledged.datasets)
    print(f"{kills} kills in {seconds:.0f} s, over {jobs} jobs and {uploads} uploads.")
    for column, heading in enumerate(("Of", "During")):
        totals = Counter(key[column] for key in killer.tally.elements())
        print(f"{heading}: {', '.join(f'{name} {number}' for name, number in totals.most_common())}")
    faults = site.ask(lambda client: list(audit(client, site.home, acknowledged, site.folder / "unbroken")))
    site.serve.terminate()
    site.serve.wait()
    time.sleep(1)
    return faults + [f"Left running: {' '.join(process.info['cmdline'])}" for process in site.processes()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    began, site = time.monotonic(), Site(Path(tempfile.mkdtemp(prefix="onecard-soak-")).resolve())
    print(f"In {site.folder}, which is kept if something is wrong.")
    try:
        faults = soak(site, arguments.kills, arguments.seed)
    finally:
        for process in site.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
    if faults:
        sys.exit("\n".join(faults))
    shutil.rmtree(site.folder)
    print("Nothing was lost, run twice or left running, and all weights are an unbroken run's.")
    print(f"It took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
