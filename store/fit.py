"""How well a stage suits a card with nothing else on it, and so which cards a job is for."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.facts import Facts
from onecard.pipeline.memory.forecast import least_card
from onecard.pipeline.memory.planner import Planner, shortfall
from onecard.pipeline.memory.settling import settle
from onecard.pipeline.memory.workload import Workload, workload_of
from onecard.pipeline.protocol import Card
from onecard.pipeline.spec import Job, Reading


class Grade(IntEnum):
    WRONG_NUMBERS = 0
    TOO_SMALL = 1
    STREAMS = 2
    """That is so slow that waiting for a larger card is likely to be quicker."""
    FITS = 3


@dataclass(frozen=True)
class Fit:
    """Of one stage of a settled job."""

    job: Job
    index: int
    facts: Facts

    @cached_property
    def work(self) -> Workload | None:
        reads = isinstance(self.job.stages[self.index], Reading)
        return workload_of(self.job, self.index, self.facts) if reads else None

    def fits(self, card: Card, *, streaming: bool) -> bool:
        if self.work is None:
            return not shortfall(*least_card(self.job, self.index, self.facts, card), card)
        return Planner(self.work, card).can_fit(streaming=streaming)

    def grade(self, card: Card) -> Grade:
        if self.job.precision == "bf16" and card.device == "cuda" and not card.has_bf16:
            return Grade.WRONG_NUMBERS
        if self.fits(card, streaming=False):
            return Grade.FITS
        return Grade.STREAMS if self.fits(card, streaming=True) else Grade.TOO_SMALL


def kind_of(card: Card) -> Card:
    """All that a plan depends on, so equal for cards that are alike."""
    return Card(**{field: getattr(card, field) for field in Card.model_fields})


def card_to_settle_for(job: Job, facts: Facts, kinds: Sequence[Card]) -> Card:
    """The least of the cards that suit it best, so that the greater ones can run it too. If none does, the largest."""

    def grade(card: Card) -> Grade:
        with suppress(JobError):
            settled = settle(job, facts, card)
            return min(Fit(settled, index, facts).grade(card) for index in range(len(job.stages)))
        return Grade.WRONG_NUMBERS

    grades = {card: grade(card) for card in set(kinds)}
    best = [card for card in kinds if grades[card] == max(grades.values())]
    if grades[best[0]] < Grade.STREAMS:
        return max(best, key=lambda card: card.budget_bytes)
    return min(best, key=lambda card: (card.has_bf16, card.budget_bytes))
