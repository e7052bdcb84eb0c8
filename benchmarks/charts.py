"""How quickly a long run's page opens and refreshes, and its metrics export: `python -m benchmarks.charts`."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from playwright.sync_api import expect
from sqlalchemy import insert, update

from onecard.pipeline.spec import parse_job
from onecard.store.home import Home
from onecard.store.store import Store
from onecard.store.tables import EventRow, StageRow
from tests.service.browser import chromium, listening, sign_in
from tests.service.in_process import app_of
from tests.service.seven_b import SPEC, queue

CHARTED = ["reward", "kl", "reply_tokens", "loss"]
PHASES = ["rollout", "score", "estimate", "learn"]
PEAKS = [f"{phase}_peak_bytes" for phase in PHASES]
METRICS = [*CHARTED, *PEAKS, *(f"{phase}_seconds" for phase in PHASES), *(f"another_{n}" for n in range(16))]
SAMPLE = {"prompt": "A prompt. " * 10, "reply": "A reply. " * 30, "score": 1}


def long_run(store: Store, steps: int) -> str:
    """A PPO stage with as many metrics and samples as a real one has."""
    stage = {"kind": "ppo", "data": "d", "reward": {"function": "length"}, "steps": 2 * steps}
    job = store.jobs.claim(queue(store, parse_job(SPEC.model_dump() | {"stages": [stage]})).id)
    noise = random.Random(0)
    with store.jobs.database.write.begin() as session:
        for first in range(1, steps + 1, 1000):
            rows = []
            for step in range(first, min(first + 1000, steps + 1)):
                metrics = {name: noise.random() for name in METRICS}
                shared = {"job_id": job.id, "stage": "1-ppo", "step": step, "time": step}
                rows += [shared | {"type": "step", "data": {"metrics": metrics}}]
                rows += [shared | {"type": "sample", "data": SAMPLE}] * 4
            session.connection().execute(insert(EventRow), rows)
        session.execute(update(StageRow).values(step=steps, metrics=metrics))
    return job.id


def show(what: str, work: Callable[[], object], times: int = 5) -> None:
    """The processor's time is the API's and this script's, without the browser's."""
    seconds, processor = [], time.process_time()
    for _ in range(times):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    processor = (time.process_time() - processor) / times
    print(f"{what:<32}{statistics.median(seconds):8.3f} s, and {processor:.3f} s of the processor", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    with TemporaryDirectory() as folder:
        store = Store.prepare(Home(Path(folder)))
        job, token = long_run(store, steps), store.home.admin_token.read_text()
        with listening(app_of(store)) as url, chromium() as browser:
            page = browser.new_page()
            sign_in(page, url, token)
            http = httpx.Client(base_url=f"{url}/v1/jobs/{job}", headers={"Authorization": f"Bearer {token}"})

            def open_page() -> None:
                page.goto("about:blank")
                page.goto(f"{url}/#/jobs/{job}")
                expect(page.locator(".chart canvas")).to_have_count(len(CHARTED))

            def fetch(path: str, **query: object) -> Callable[[], object]:
                return lambda: http.get(path, params=query, timeout=600).raise_for_status()

            curves = {"stage": "1-ppo", "metric": CHARTED + PEAKS}
            show("open the page, to its charts", open_page)
            page.close()
            show("whole curves", fetch("curves", **curves))
            show("their newest point", fetch("curves", **curves, first_step=steps - 255, width=256))
            show("one step's replies", fetch("samples", stage="1-ppo", step=steps))
            show("notes", fetch("events", type="note"))
            show("metrics.csv", fetch("metrics.csv"), times=1)
            show("tensorboard.zip", fetch("tensorboard.zip"), times=1)


if __name__ == "__main__":
    main()
