"""The signs that a policy has collapsed, each judged against how its run began."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from onecard.pipeline.data.tokens import Ids
from onecard.pipeline.protocol import Metrics

PHRASE_TOKENS, SHORTEST_LOOP, LOOPING_SHARE = 4, 12, 0.8
LEAST_RISE = 0.4
"""Of a share of the replies, over what it was at first."""
ANSWER_TOKENS = 8
"""Replies that begin this short are moves or answers, and one of them may well be right for nearly every prompt."""
CHANCE_NATS, ROUNDING_NATS = 5.0, 0.01
"""If replies come from the policy, their log-ratios add up to under -x with a chance of at most exp(-x), however few
or noisy they are. The second, for each token, allows for rounding between sampling and learning."""


class Fingerprint(NamedTuple):
    """What is kept of a reply."""

    prompt: int
    text: int
    """Like `prompt`, a checksum."""
    tokens: int
    empty: bool
    loops: bool

    @classmethod
    def of(cls, prompt: Ids, reply: Ids, text: str) -> Self:
        said = text.strip()
        return cls(zlib.crc32(prompt.tobytes()), zlib.crc32(said.encode()), len(reply), not said, loops(reply.tolist()))


def loops(tokens: Sequence[int]) -> bool:
    """Whether nearly all of its second half is phrases that it has three times or more. Twice is only a summary."""
    if len(tokens) < SHORTEST_LOOP:
        return False
    phrases = [tuple(tokens[start : start + PHRASE_TOKENS]) for start in range(len(tokens) - PHRASE_TOKENS + 1)]
    counts, late = Counter(phrases), phrases[len(phrases) // 2 :]
    return sum(counts[phrase] >= 3 for phrase in late) >= LOOPING_SHARE * len(late)


def describe(replies: Sequence[Fingerprint]) -> Metrics:
    texts = Counter(reply.text for reply in replies)
    ((commonest, count),) = texts.most_common(1)
    # One prompt may have one best reply, and a group's replies are all to one prompt.
    to_several = len({reply.prompt for reply in replies if reply.text == commonest}) > 1
    totals = {
        "reply_tokens": sum(reply.tokens for reply in replies),
        "distinct": len(texts),
        "empty": sum(reply.empty for reply in replies),
        "looping": sum(reply.loops for reply in replies),
        "same_reply": count * to_several,
    }
    return {name: total / len(replies) for name, total in totals.items()}


@dataclass(frozen=True)
class Sign:
    severity: float
    """0 is as the run began, and 1 or more is a collapse."""
    seen: str
    remedy: str


def worst_sign(replies: Sequence[Fingerprint], log_ratio: float, first: Metrics) -> Sign:
    """`log_ratio` is the sum of the replies', and `first` describes the run's first replies."""
    now = describe(replies)

    def risen(name: str, limit: float, what: str, remedy: str) -> Sign:
        severity = (now[name] - first[name]) / max(limit - first[name], LEAST_RISE)
        return Sign(severity, f"{now[name]:.0%} of its replies {what}, against {first[name]:.0%} at first", remedy)

    closer = "and raise beta or lower learning_rate."
    signs = [
        risen("empty", 0.5, "are empty", f"Check that the reward scores an empty reply below a real one, {closer}"),
        risen("looping", 0.5, "loop on themselves", f"Check that the reward does not pay for repetition, {closer}"),
        Sign(
            -log_ratio / (CHANCE_NATS + ROUNDING_NATS * now["reply_tokens"] * len(replies)),
            f"its KL is {log_ratio / len(replies):.3g}, further below zero than chance explains",
            "Its replies are not those of the policy that learns. Use a wider precision, or lower learning_rate.",
        ),
    ]
    if first["reply_tokens"] > ANSWER_TOKENS:
        remedy = f"Check that the reward depends on the prompt, {closer}"
        signs.append(risen("same_reply", 0.95, "are the same, whatever the prompt", remedy))
    return max(signs, key=lambda sign: sign.severity)
