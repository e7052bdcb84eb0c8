"""Gathers what the planner needs to know of a job, from the cache where it can, and asks it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from onecard.pipeline.checks import CheckJob, CheckModels, DataReport, JobReport, ModelsReport, gather_facts
from onecard.pipeline.errors import JobError
from onecard.pipeline.hub.model_files import has_tokenizer
from onecard.pipeline.inputs import Inputs
from onecard.pipeline.lineage import Lineage
from onecard.pipeline.memory.facts import AdapterShape, Shape
from onecard.pipeline.memory.forecast import Forecast, forecast
from onecard.pipeline.protocol import Card
from onecard.pipeline.spec import DataKind, Job, Reading
from onecard.server.checks import run_check
from onecard.store.cache import Cache, Entry
from onecard.store.fit import card_to_settle_for, kind_of

TYPICAL_GPU = Card(device="cuda", name="a typical Ampere GPU", budget_bytes=0, capability=(8, 6))

Key = TypeVar("Key")
Value = TypeVar("Value")
Shapes = Mapping[str, Shape | AdapterShape]


class DoesNotFit(JobError):
    def __init__(self, answer: Forecast) -> None:
        super().__init__(answer.problem)
        self.changes = answer.changes


class PlanView(Forecast):
    card: Card
    """The one that the answer is for."""
    data: dict[str, DataReport]
    """By the name of each stage whose rows have been measured."""
    notes: list[str]


def card_with(memory: int | None, own: Card) -> Card:
    """One's own card, or else a GPU like it that has this much memory."""
    if memory is None:
        return own
    return (own if own.device == "cuda" else TYPICAL_GPU).model_copy(update={"budget_bytes": memory})


@dataclass(frozen=True, kw_only=True)
class Planning:
    job: Job
    inputs: Inputs
    rows: dict[str, dict[DataKind, int]]
    """By dataset, for each kind that it serves."""
    cards: Sequence[Card]
    cache: Cache
    pace_of: Callable[[str], Mapping[str, float]] = lambda _: {}
    """By the card's name."""

    @cached_property
    def card(self) -> Card:
        """The one that the job is planned for, and that settles its `auto`s."""
        if len(kinds := list(dict.fromkeys(map(kind_of, self.cards)))) == 1:
            return kinds[0]
        facts = replace(gather_facts(self._shapes(), self.inputs, {}), rows=self._rows_read())
        return card_to_settle_for(self.job, facts, kinds)

    @cached_property
    def pace(self) -> Mapping[str, float]:
        return self.pace_of(self.card.name)

    def known_plan(self, *, measure: bool) -> PlanView | None:
        """None if it would take a check."""
        shapes, reports = _known(self._shape_entries()), _known(self._report_entries())
        if len(shapes) < len(self._shape_entries()) or (measure and self._can_measure()):
            return None
        return self._view(shapes, reports)

    def plan(self, *, measure: bool) -> PlanView:
        """A check takes seconds. Without `measure` it reads no data, and only the reports in the cache are used."""
        if known := self.known_plan(measure=measure):
            return known
        if measure and self._can_measure():
            report = self._check(submitting=False)
            return self._view(report.facts.shapes, report.data)
        return self._view(self._shapes(), _known(self._report_entries()))

    def accept(self) -> tuple[JobReport, Forecast]:
        """The whole check that a job passes before it runs."""
        report = self._check(submitting=True)
        facts = replace(report.facts, rows=self._rows_read())
        answer = forecast(report.job, facts, self.card, self.pace)
        if not answer.fits:
            raise DoesNotFit(answer)
        return report.model_copy(update={"facts": facts}), answer

    def _check(self, *, submitting: bool) -> JobReport:
        # Named first, so that nothing is kept for a file that changes during the check.
        shapes, reports = self._shape_entries(), self._report_entries()
        report = run_check(CheckJob(job=self.job, inputs=self.inputs, card=self.card, submitting=submitting), JobReport)
        for name, entry in shapes.items():
            entry.write(report.facts.shapes[name])
        for index, data in report.data.items():
            reports[index].write(data)
        return report

    def _shapes(self) -> Shapes:
        entries, folders = self._shape_entries(), self.inputs.models
        if len(known := _known(entries)) == len(entries):
            return known
        read = run_check(CheckModels(locations=[folders[name] for name in entries]), ModelsReport).shapes
        return {name: entry.write(read[folders[name]]) for name, entry in entries.items()}

    def _view(self, shapes: Shapes, reports: Mapping[int, DataReport]) -> PlanView:
        facts = replace(gather_facts(shapes, self.inputs, reports), rows=self._rows_read())
        return PlanView(
            card=self.card,
            data={self.job.stage_name(index): report for index, report in reports.items()},
            notes=[f"{name} has no tokenizer, so no rows can be measured." for name in self._without_tokenizer()],
            **dict(forecast(self.job, facts, self.card, self.pace)),
        )

    def _shape_entries(self) -> dict[str, Entry[Shape | AdapterShape]]:
        return {name: self.cache.shape(self.inputs.models[name]) for name in self.inputs.with_weights(self.job)}

    def _report_entries(self) -> dict[int, Entry[DataReport]]:
        return {index: self.cache.report(self.job, index, self.inputs) for index in self._training()}

    def _can_measure(self) -> bool:
        """Whether measuring would tell more."""
        return not all(entry.read() for entry in self._report_entries().values()) and not self._without_tokenizer()

    def _without_tokenizer(self) -> list[str]:
        """A config is enough for a plan of the memory."""
        lineage, inputs = Lineage(self.job, self.inputs.bases), self.inputs
        learnt = [lineage.start(index) for index in self._training()]
        learnt += [one for index in self._training() for _, one in lineage.reward_models(index)]
        names = sorted({one.tokenizer for one in learnt})
        return [name for name in names if not has_tokenizer(inputs.tokenizer_folder(self.job, name))]

    def _training(self) -> dict[int, Reading]:
        return {index: stage for index, stage in enumerate(self.job.stages) if isinstance(stage, Reading)}

    def _rows_read(self) -> dict[str, int]:
        """Of each dataset, the most that a stage reads. Refuses a dataset that has nothing for its stage."""
        read: dict[str, int] = {}
        for index, stage in self._training().items():
            for name in stage.datasets:
                if stage.data_kind not in (served := self.rows[name]):
                    raise JobError(
                        f"Stage {index + 1} ({stage.kind}): {self.inputs.datasets[name].name} has no "
                        f"{stage.data_kind!r} rows; it serves only {', '.join(served)}. "
                        "Use another file, or give a columns mapping."
                    )
                read[name] = max(read.get(name, 0), served[stage.data_kind])
        return read


def _known(entries: Mapping[Key, Entry[Value]]) -> dict[Key, Value]:
    return {key: value for key, entry in entries.items() if (value := entry.read())}
