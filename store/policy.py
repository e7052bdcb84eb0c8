"""Whose turn it is on a card, as a pure function of plain data. docs/turns.md gives the rules in words."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

HALF_LIFE = 24 * 3600
PATIENCE = 4 * 3600
"""After this long, neither a priority nor the owner's short jobs keep a job from a turn."""
SHORT = 30 * 60
SHORT_PART = 1 / 4
"""A short job passes only one that has several times as much left to do."""
USEFUL_PART = 1 / 3
"""Of a slice. Less is not worth loading a model for, unless the job ends in it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Claim:
    """A job that can start."""

    job: str
    owner: str
    priority: int = 0
    place: int
    queued_at: float
    seconds_run: float = 0
    seconds_left: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Share:
    """What a person has had of the card."""

    seconds: float = 0
    """Their recent time, as it stood at `left_at`."""
    left_at: float = 0
    """The last moment at which a job of theirs had the card."""
    turn_seconds: float = 0
    """Of their latest turn."""
    reserved: float = 0
    """What their reservations add to their recent time."""
    cards: int = 0
    """How many they hold, beside the one that is being given out."""

    def recent(self, now: float) -> float:
        return self.seconds * fading(now - self.left_at) + self.reserved

    def after(self, seconds: float, now: float) -> "Share":
        """They have had the card for the last `seconds`."""
        had = self.seconds * fading(now - self.left_at) + faded(now - seconds, now, now)
        return replace(self, seconds=had, left_at=now, turn_seconds=self.turn_seconds + seconds)


@dataclass(frozen=True)
class Turn:
    claim: Claim
    seconds_had: float
    """Not 0 if its owner's turn carries on from their last job."""


def fading(seconds: float) -> float:
    return math.exp2(-max(seconds, 0) / HALF_LIFE)


def faded(start: float, end: float, now: float) -> float:
    """What that span of time counts for now. Only its past part counts."""
    return (fading(now - end) - fading(now - start)) * HALF_LIFE / math.log(2)


def holding(shares: Mapping[str, Share], owners: Iterable[str]) -> dict[str, Share]:
    """The shares, while each of the other cards is held by one of these people."""
    held = {owner: replace(shares.get(owner, Share()), cards=count) for owner, count in Counter(owners).items()}
    return {**shares, **held}


def next_turn(claims: Iterable[Claim], shares: Mapping[str, Share], now: float, slice_seconds: float) -> Turn | None:
    """A job that has the card keeps it for the slice, and then claims it like any other, as if queued just now."""
    by_owner = defaultdict(list)
    for claim in claims:
        by_owner[claim.owner].append(claim)
    people = [_Person.of(own, shares.get(owner, Share()), now) for owner, own in by_owner.items()]
    if not people:
        return None
    top = max(person.priority for person in people)
    fewest = min(person.share.cards for person in people if person.priority == top)
    rivals = [person for person in people if (person.priority, person.share.cards) == (top, fewest)]
    longest_wait = min(person.waiting_since for person in rivals)
    last_left = max((share.left_at for share in shares.values() if not share.cards), default=0)

    def carries_on(person: _Person) -> bool:
        rest = slice_seconds - person.share.turn_seconds
        useful = min(person.claim.seconds_left, USEFUL_PART * slice_seconds)
        return len(people) > 1 and not fewest and person.share.left_at == last_left and rest > useful

    # Nobody begins a second turn while someone who waited through their last one still waits.
    allowed = [person for person in rivals if person.share.left_at <= longest_wait or carries_on(person)]
    first = min(allowed, key=lambda person: (person.share.recent(now), person.waiting_since, person.claim.place))
    return Turn(first.claim, first.share.turn_seconds if carries_on(first) else 0)


@dataclass(frozen=True)
class _Person:
    claim: Claim
    share: Share
    waiting_since: float
    priority: float

    @classmethod
    def of(cls, own: list[Claim], share: Share, now: float) -> "_Person":
        claim = _own_choice(sorted(own, key=lambda claim: (-claim.priority, claim.place)), now)
        since = max(share.left_at, min(claim.queued_at for claim in own))
        return cls(claim, share, since, math.inf if now - since >= PATIENCE else claim.priority)


def _own_choice(own: list[Claim], now: float) -> Claim:
    """The first in its owner's order. Once that one has had a turn, their short jobs pass it."""
    first = own[0]
    if not first.seconds_run or now - first.queued_at >= PATIENCE:
        return first
    limit = min(SHORT, SHORT_PART * first.seconds_left)
    short = (one for one in own if one.priority == first.priority and one.seconds_run + one.seconds_left < limit)
    return next(short, first)
