"""The queue and the cards for Prometheus, read afresh at each scrape. Nothing here is hidden from any member."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from onecard.server.context import TheService
from onecard.store.card import LOCAL, read_readings
from onecard.store.states import Status, status_of
from onecard.store.store import Store

router = APIRouter()


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(service: TheService) -> PlainTextResponse:
    return PlainTextResponse(generate_latest(_Gauges(service.store)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class _Gauges(Collector):
    store: Store

    def collect(self) -> Iterator[GaugeMetricFamily]:
        store, now = self.store, time.time()
        yield self._jobs()
        yield from self._cards()
        for name, meaning, value in (
            ("longest_wait_seconds", "Of the queued jobs.", now - (store.census.waiting_since() or now)),
            ("disk_free_bytes", "On the disk that holds the jobs.", store.disk.free_bytes()),
            ("webhook_waiting", "Notices that have yet to be delivered.", store.webhook.waiting()),
        ):
            yield GaugeMetricFamily(f"onecard_{name}", meaning, value)
        yield from self._progress()

    def _cards(self) -> Iterator[GaugeMetricFamily]:
        cards = read_readings(self.store.home)
        labels = [] if cards[0].id == LOCAL else ["card"]
        for name, meaning, values in (
            ("card_lost", "1 while the card cannot be used.", [bool(card.lost) for card in cards]),
            ("card_total_bytes", "The card's memory.", [card.total_bytes for card in cards]),
            ("card_free_bytes", "What no program holds of it.", [card.free_bytes for card in cards]),
            ("card_budget_bytes", "What a job may use of it.", [card.budget_bytes for card in cards]),
            ("host_free_bytes", "The machine's available memory.", [card.host_free_bytes for card in cards]),
        ):
            gauge = GaugeMetricFamily(f"onecard_{name}", meaning, labels=labels)
            for card, value in zip(cards, values, strict=True):
                gauge.add_metric([card.id] * len(labels), value)
            yield gauge

    def _jobs(self) -> GaugeMetricFamily:
        counts = Counter[tuple[str, str]]()
        for owner, state, count in self.store.census.jobs():
            counts[owner, status_of(state)] += count
        jobs = GaugeMetricFamily("onecard_jobs", "Jobs that have not been deleted.", labels=["owner", "status"])
        for owner in sorted({owner for owner, _ in counts}):
            # With zeros, or an alert on a rise would miss the first failure.
            for status in get_args(Status):
                jobs.add_metric([owner, status], counts[owner, status])
        return jobs

    def _progress(self) -> Iterator[GaugeMetricFamily]:
        labels = ["job_id", "stage"]  # Prometheus keeps `job` for itself.
        done = GaugeMetricFamily("onecard_stage_step", "Steps that the running stage has made.", labels=labels)
        total = GaugeMetricFamily("onecard_stage_steps", "Steps that it has in all.", labels=labels)
        for job in self.store.jobs.named(self.store.jobs.on_card()):
            if stage := job.current_stage:
                done.add_metric([job.id, stage.name], stage.step)
                total.add_metric([job.id, stage.name], stage.steps)
        yield from (done, total)
