"""The policy, run forward on paper: for places and estimated starts, and for the simulated week."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from onecard.store.policy import Claim, Share, holding, next_turn

FINE_SPELLS = 50
"""After each so many on each card, an estimate goes on with slices twice as long, to get through months quickly."""


@dataclass(frozen=True)
class Spell:
    """A stretch of time in which one job has a card."""

    claim: Claim
    start: float
    end: float


@dataclass(eq=False)
class _Card:
    free_at: float
    """The end of its latest spell."""
    job: str | None = None
    """Unless that spell was its last."""
    owner: str | None = None
    turn_seconds: float = 0


class Rehearsal:
    """It takes every job to fit every card."""

    def __init__(
        self,
        claims: Iterable[Claim],
        shares: Mapping[str, Share],
        now: float,
        slice_seconds: float,
        *,
        cards: int = 1,
        running: Mapping[str, float] | None = None,
        switch_seconds: float = 0,
    ) -> None:
        """`running` has each such job's time in its turn. `switch_seconds` is lost each time that a job resumes.

        A claim that is queued after `now` arrives then.
        """
        self._claims, self._shares = {claim.job: claim for claim in claims}, dict(shares)
        self._slice, self._switch = slice_seconds, switch_seconds
        self._cards = [_Card(now, job, self._claims[job].owner, had) for job, had in (running or {}).items()]
        self._cards += [_Card(now) for _ in range(cards - len(self._cards))]

    def spells(self) -> list[Spell]:
        """Until every job has ended."""
        spells = []
        while self._claims:
            spells.append(self._next())
        return spells

    def starts(self) -> dict[str, float]:
        """When each job that waits gets a card, in that order."""
        waiting, count = {claim.job for claim in self._waiting()}, 0
        starts: dict[str, float] = {}
        while len(starts) < len(waiting):
            if (spell := self._next()).claim.job in waiting:
                starts.setdefault(spell.claim.job, spell.start)
            count += 1
            self._slice *= 1 if count % (FINE_SPELLS * len(self._cards)) else 2
        return starts

    def _waiting(self) -> list[Claim]:
        running = {card.job for card in self._cards}
        return [claim for job, claim in self._claims.items() if job not in running]

    def _next(self) -> Spell:
        waiting = self._waiting()
        first_arrival = min((claim.queued_at for claim in waiting), default=math.inf)

        def next_use(card: _Card) -> float:
            return card.free_at if card.job else max(card.free_at, first_arrival)

        # No job gives way to one that a free card can take.
        card = min(self._cards, key=lambda card: (next_use(card), card.job is not None))
        start, claim = next_use(card), self._claims[card.job] if card.job else None
        if claim is None or card.turn_seconds >= self._slice:
            claim = self._decide(card, [*filter(None, [claim]), *waiting], start)
        if (seconds := self._slice - card.turn_seconds) <= 0:  # Nobody wants the card, until another job arrives.
            arrival = min((one.queued_at for one in waiting if one.queued_at > start), default=math.inf)
            seconds = min(self._slice, arrival - start)
        # Time must move, however small a remainder rounding has left.
        seconds = min(max(seconds, 1e-3), claim.seconds_left)
        end = card.free_at = start + seconds
        card.turn_seconds += seconds
        share = self._shares.get(claim.owner, Share()).after(seconds, end)
        self._shares[claim.owner] = replace(share, turn_seconds=card.turn_seconds)
        if seconds < claim.seconds_left:
            run, left = claim.seconds_run + seconds, claim.seconds_left - seconds
            self._claims[claim.job] = replace(claim, queued_at=end, seconds_run=run, seconds_left=left)
        else:
            del self._claims[claim.job]
            card.job = None
        return Spell(claim, start, end)

    def _decide(self, card: _Card, claims: list[Claim], now: float) -> Claim:
        others = (one.owner for one in self._cards if one is not card and (one.job or one.free_at > now))
        here = (claim for claim in claims if claim.queued_at <= now)
        turn = next_turn(here, holding(self._shares, filter(None, others)), now, self._slice)
        assert turn
        if (claim := turn.claim).job == card.job:
            return claim
        card.job, card.owner, card.turn_seconds = claim.job, claim.owner, turn.seconds_had
        return replace(claim, seconds_left=claim.seconds_left + self._switch * bool(claim.seconds_run))
