"""Scores replies with a rule, under a time limit, and names the row when that goes wrong."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from onecard.pipeline.data.rows import Prompt
from onecard.pipeline.errors import JobError
from onecard.pipeline.rules.calling import AT_START, Attempt, TrainerState
from onecard.pipeline.rules.catalogue import find_offer, suggestion
from onecard.pipeline.rules.process import LOAD_SECONDS, Failure, RuleProcess
from onecard.pipeline.rules.sources import BuiltIn, Offer
from onecard.pipeline.spec import Rule

CALL_SECONDS = 120
_TRIED_ROWS = 4
_CHECKED_AT_ONCE = 1024
_STAND_INS = ("The answer is 4.", "")


class RunningRule:
    def __init__(self, rule: Rule, folder: Path | None, seconds: float = CALL_SECONDS) -> None:
        self._rule, self._seconds = rule, seconds
        self._subject = f"The reward function '{rule.function}'"
        self._process = RuleProcess()
        try:
            self.source, self._offer = find_offer(rule.function, folder, self._process)
            self._check_arguments(self._offer)
            self.needed_columns = self._load()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.close()

    def score(self, attempts: Sequence[Attempt], state: TrainerState = AT_START) -> list[float]:
        """A row for which the function returns None scores 0."""
        try:
            return self._call(attempts, state) if attempts else []
        except Failure as failure:
            raise JobError(self._blame(failure, attempts, state)) from None

    def _check_arguments(self, offer: Offer) -> None:
        """`**kwargs` is there for the columns, and would swallow a misspelt argument."""
        known = [argument.name for argument in offer.arguments]
        for name in self._rule.args:
            if name not in known:
                advice = f"{suggestion(name, known)}It takes {', '.join(known) or 'none'}."
                raise JobError(f"{self._subject} has no argument '{name}'. {advice}")

    def _load(self) -> list[str]:
        try:
            arguments = self.source, self._offer.name, self._rule.args
            return list(self._process.ask("load", *arguments, seconds=LOAD_SECONDS))
        except Failure as failure:
            raise JobError(f"{self._subject} cannot start with these `args`. {failure}") from None

    def _revive(self) -> None:
        if not self._process.running:
            self._load()

    def _call(self, attempts: Sequence[Attempt], state: TrainerState) -> list[float]:
        self._revive()
        return list(self._process.ask("score", list(attempts), state, seconds=self._seconds))

    def _blame(self, failure: Failure, attempts: Sequence[Attempt], state: TrainerState) -> str:
        if failure.row is not None or len(attempts) == 1:
            return f"{self._subject} failed. {failure} The row has {_show(attempts[failure.row or 0])}."
        self._revive()  # A slow import must not use up the time for the search.
        deadline = time.monotonic() + self._seconds
        for attempt in attempts:
            try:
                self._call([attempt], state)
            except Failure as alone:
                return self._blame(alone, [attempt], state)
            if time.monotonic() > deadline:
                break
        return (
            f"{self._subject} failed on a batch of {len(attempts)} rows, and on no row that was tried alone. "
            f"{failure} The first has {_show(attempts[0])}."
        )


def try_rule(rule: Rule, folder: Path | None, prompts: Sequence[Prompt], seconds: float = 30) -> None:
    """Raises JobError for what can be known before there is a model to write replies."""
    with RunningRule(rule, folder, seconds) as running:
        layouts = {tuple(prompt.columns): prompt for prompt in prompts}
        columns = sorted({name for layout in layouts for name in layout})
        for name in running.needed_columns:
            if name.lower() not in map(str.lower, columns):
                raise JobError(
                    f"The reward function '{rule.function}' needs '{name}', as a column or in `args`. "
                    f"The data's columns are: {', '.join(columns) or 'none'}."
                )
        few = [*prompts[:_TRIED_ROWS], *list(layouts.values())[:_TRIED_ROWS]]
        running.score([_stand_in(prompt, reply) for prompt in few for reply in _STAND_INS])
        if isinstance(running.source, BuiltIn):
            # These are quick, and read a row's cell whatever the reply is.
            for start in range(0, len(prompts), _CHECKED_AT_ONCE):
                running.score([_stand_in(prompt, "") for prompt in prompts[start : start + _CHECKED_AT_ONCE]])


def _stand_in(prompt: Prompt, reply: str) -> Attempt:
    return Attempt(prompt, reply, list(range(len(reply.split()) + 1)))


def _show(attempt: Attempt) -> str:
    prompt, columns = attempt.prompt.messages[-1].content, ", ".join(attempt.prompt.columns)
    return (
        f"the prompt {_start_of(prompt)}, the reply {_start_of(attempt.reply)} "
        f"and {f'the columns {columns[:200]}' if columns else 'no columns'}"
    )


def _start_of(text: str, length: int = 200) -> str:
    return repr(text[:length] + "..." * (len(text) > length))
