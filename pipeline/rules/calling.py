"""Calls a reward function as TRL's GRPOTrainer does, and checks what comes back."""

import asyncio
import inspect
import math
import reprlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, SupportsFloat

from onecard.pipeline.data.rows import Prompt
from onecard.pipeline.errors import JobError

Function = Callable[..., Any]

BATCH = frozenset({"prompts", "completions", "completion_ids"})
SUPPLIED = BATCH | {"trainer_state", "log_extra", "log_metric"}
_LARGEST_SCORE = 3e38
"""Scores are trained on in float32."""


@dataclass(frozen=True)
class Attempt:
    prompt: Prompt
    reply: str
    reply_ids: list[int]


@dataclass(frozen=True)
class TrainerState:
    """A function's `trainer_state`, under transformers' names."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0


AT_START = TrainerState()


class BadScore(JobError):
    def __init__(self, message: str, row: int) -> None:
        super().__init__(message)
        self.row = row


def named_parameters(function: Function) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def takes_any_keyword(function: Function) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def is_factory(function: Function) -> bool:
    """Whether it takes only settings and returns the reward function, as `get_soft_overlong_punishment` does."""
    return BATCH.isdisjoint(named_parameters(function)) and not takes_any_keyword(function)


class Caller:
    def __init__(self, function: Function, args: Mapping[str, object]) -> None:
        if is_factory(function):
            function, args = function(**args), {}
            if not callable(function):
                raise JobError("It neither takes `completions` nor returns a function that does.")
        self._function, self._args = function, args
        self._parameters = named_parameters(function)
        # One loop for all calls: a client that an async function keeps is tied to the loop that it was made in.
        self._runner = asyncio.Runner()

    @property
    def needed_columns(self) -> list[str]:
        given = SUPPLIED | self._args.keys()
        return [name for name, p in self._parameters.items() if p.default is p.empty and name not in given]

    def __call__(self, attempts: Sequence[Attempt], state: TrainerState) -> list[float]:
        keywords = {**self._columns(attempts), **self._args, **_supplied(attempts, state)}
        if not takes_any_keyword(self._function):
            keywords = {name: value for name, value in keywords.items() if name in self._parameters}
        result = self._function(**keywords)
        if inspect.isawaitable(result):
            result = self._runner.run(_wait_for(result))
        return _scores(result, len(attempts))

    def _columns(self, attempts: Sequence[Attempt]) -> dict[str, list[object]]:
        """Each column under its own name, in lower case, and as the function spells it. An absent cell is None."""
        rows = [
            {name.lower(): cell for name, cell in a.prompt.columns.items()} | {**a.prompt.columns} for a in attempts
        ]
        names = {name for row in rows for name in row}
        names |= {name for name in self._parameters if name.lower() in names} | {*self.needed_columns}
        return {name: [row.get(name, row.get(name.lower())) for row in rows] for name in sorted(names)}


def _supplied(attempts: Sequence[Attempt], state: TrainerState) -> dict[str, object]:
    return {
        "prompts": [
            [asdict(message) for message in a.prompt.messages]
            if a.prompt.conversational
            else a.prompt.messages[-1].content
            for a in attempts
        ],
        "completions": [
            [{"role": "assistant", "content": a.reply}] if a.prompt.conversational else a.reply for a in attempts
        ],
        "completion_ids": [a.reply_ids for a in attempts],
        "trainer_state": state,
        "log_extra": lambda column, values: None,
        "log_metric": lambda name, value: None,
    }


async def _wait_for(result: Awaitable[object]) -> object:
    return await result


def _scores(result: object, count: int) -> list[float]:
    if hasattr(result, "tolist"):
        result = result.tolist()
    if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | set):
        raise JobError(f"It returned {reprlib.repr(result)}, and must return a list with a number for each reply.")
    values = list(result)
    if len(values) != count:
        raise JobError(f"It returned {len(values)} values, and must return {count}: one for each reply.")
    return [_score(value, row) for row, value in enumerate(values)]


def _score(value: object, row: int) -> float:
    if value is None:
        return 0.0
    if isinstance(value, list) and len(value) == 1:  # A classifier's logits are [replies, 1].
        (value,) = value
    score = float(value) if isinstance(value, SupportsFloat) and not isinstance(value, str) else math.nan
    if not abs(score) < _LARGEST_SCORE:
        raise BadScore(f"It returned {reprlib.repr(value)}, and must return a finite number or None.", row)
    return score
