"""The two programs that Ray runs: `python -m onecard.worker.ray.on_node gauge|stage DESK`.

Both do on their node what the local launcher does on the server, with the same code.
"""

import os
import sys
import time
from contextlib import suppress
from heapq import nlargest
from importlib.metadata import version
from pathlib import Path

from onecard.pipeline.protocol import Failed, StageFolder
from onecard.store.card import HOLDERS_NAMED, CardReading
from onecard.worker.devices import Cpu, host_holders
from onecard.worker.gauge import Gauge
from onecard.worker.launcher import CardLost
from onecard.worker.local import start_stage
from onecard.worker.ray.exchange import (
    BEAT_SECONDS,
    Desk,
    Ending,
    GaugeOrder,
    GaugeReport,
    StageOrder,
    StageReport,
    read,
    write,
)

POLL_SECONDS = 0.1
HOLDERS_SECONDS = 10


def _not_shared(path: Path) -> str:
    return f"The node cannot see {path} as the server does. Mount it on every node at that path, for the same user."


def watch_cards(desk: Desk) -> None:
    """Ray has given this program the node's GPUs, so that it gives them to no other."""
    if not (order := read(desk.order, GaugeOrder)):
        sys.exit(_not_shared(desk.path.parents[1]))
    if not order.witness.exists():
        sys.exit(_not_shared(order.witness.parent))
    if (release := version("onecard")) != order.release:
        sys.exit(f"The node has onecard {release}, and the server {order.release}. Install the same on both.")
    gauges = [Gauge(order.limits, gpu) for gpu in _given_gpus()] if order.on_gpus else []
    known: list[str] = []
    holders, holders_at = [], -float("inf")
    while desk.order.exists():
        if set(ended := desk.ended_runs()) - set(known):
            for gauge in gauges:
                gauge.close()  # The driver may be why a stage ended.
        known = ended
        if time.monotonic() > holders_at + HOLDERS_SECONDS:
            holders, holders_at = nlargest(HOLDERS_NAMED, host_holders(), lambda one: one.bytes or 0), time.monotonic()
        readings = list(map(_read_gpu, gauges)) or [Cpu().read(order.limits)] * order.cards
        cards = [one if isinstance(one, str) else with_share_of_host(one, order.cards) for one in readings]
        with suppress(OSError):  # The disk is full, or the desk has just gone.
            write(desk.report, GaugeReport(cards=cards, host_holders=holders, after=ended))
        time.sleep(BEAT_SECONDS)


def _given_gpus() -> list[str]:
    return sorted(os.environ["CUDA_VISIBLE_DEVICES"].split(","), key=lambda gpu: (len(gpu), gpu))


def _read_gpu(gauge: Gauge) -> CardReading | str:
    try:
        reading = gauge.read()
    except CardLost as loss:
        return str(loss)
    if reading.device == "cuda":
        return reading
    gauge.close()
    return "Ray counts a GPU that the driver does not show. See what `nvidia-smi` says on the node."


def with_share_of_host(reading: CardReading, cards: int) -> CardReading:
    """Each of a node's cards gets an equal part, or stages that start together would all count on the same memory."""
    if reading.host_bytes is None:
        return reading.model_copy(update={"budget_bytes": min(reading.budget_bytes, reading.total_bytes // cards)})
    share = reading.host_bytes // cards
    return reading.model_copy(update={"host_bytes": share, "host_free_bytes": min(share, reading.host_free_bytes)})


def attend_stage(desk: Desk) -> None:
    if order := read(desk.order, StageOrder):
        write(desk.ending, Ending(failure=_run(desk, order)))


def _run(desk: Desk, order: StageOrder) -> Failed | None:
    if missing := next((path for path in order.reads if not path.exists()), None):
        return Failed(message=_not_shared(missing))
    os.environ["OMP_NUM_THREADS"] = str(order.threads)  # Ray has set it to 1.
    run, beat_at = start_stage(order.program, StageFolder(order.folder), order.gpu_uuid), 0.0
    while not (outcome := run.poll()):
        if not desk.go.exists():
            run.stop() if desk.stop.exists() else run.kill()
        if time.monotonic() > beat_at:
            beat_at = time.monotonic() + BEAT_SECONDS
            with suppress(OSError):
                write(desk.report, StageReport(holder=run.holder()))
        time.sleep(POLL_SECONDS)
    return outcome if isinstance(outcome, Failed) else None


if __name__ == "__main__":
    {"gauge": watch_cards, "stage": attend_stage}[sys.argv[1]](Desk(Path(sys.argv[2])))
