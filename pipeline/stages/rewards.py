"""Where an episode's score comes from: adapters on the backbone, classifiers that visit the device, and rules."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from onecard.pipeline.data.chat import Chat
from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.workload import Judge
from onecard.pipeline.model.adapter_files import load_adapter, read_offset
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.model.classifier import Reader, VisitingClassifier, find_label
from onecard.pipeline.model.loading import load_tokenizer
from onecard.pipeline.model.placing import place_whole
from onecard.pipeline.model.reloading import load_whole, with_adapter
from onecard.pipeline.model.roles import Head, Role
from onecard.pipeline.rules.calling import AT_START, Attempt, TrainerState
from onecard.pipeline.rules.running import RunningRule
from onecard.pipeline.spec import Classifier, Rule
from onecard.pipeline.stages.episodes import Episode
from onecard.pipeline.stages.sources import Sources


class Scorer(Protocol):
    def __call__(self, episodes: Sequence[Episode], state: TrainerState) -> Tensor:
        """[episodes], on the host."""


@dataclass(frozen=True)
class AdapterScorer:
    backbone: Backbone
    chat: Chat
    reader: Reader | None
    role: Role
    head: Head

    @classmethod
    def load(cls, sources: Sources, judge: Judge, backbone: Backbone, chat: Chat) -> "AdapterScorer":
        saved, device = load_adapter(sources.folder(judge.learnt.newest), backbone.model), backbone.device
        assert saved.head is not None
        own, policys = load_tokenizer(sources.tokenizer(judge.learnt)), chat.tokenizer
        alike = own.chat_template == policys.chat_template and own.get_vocab() == policys.get_vocab()
        reader = None if alike else Reader(own, judge.shape.positions)
        return cls(
            backbone, chat, reader, saved.role.frozen(device.place, device.dtype), saved.head.frozen(device.place)
        )

    def __call__(self, episodes: Sequence[Episode], state: TrainerState) -> Tensor:
        rows = [episode.as_read(self.chat, self.reader) for episode in episodes]
        return torch.cat(self.backbone.measure(self.role, rows, lambda _, states: self.head(states)))


@dataclass(frozen=True)
class GuestScorer:
    backbone: Backbone
    chat: Chat
    reader: Reader
    classifier: VisitingClassifier

    def __call__(self, episodes: Sequence[Episode], state: TrainerState) -> Tensor:
        rows = [episode.as_read(self.chat, self.reader) for episode in episodes]
        with self.backbone.residency.making_room():
            return self.classifier.score(rows, self.backbone.plan.tokens_per_pass)


def invite(sources: Sources, guest: Judge) -> tuple[Reader, VisitingClassifier]:
    """Loaded on the device, where it is quantised, and left waiting on the host."""
    device, folder, label = sources.context.device, sources.folder(guest.learnt.newest), 0
    reader = Reader(load_tokenizer(sources.tokenizer(guest.learnt)), guest.shape.positions)
    if guest.learnt.adapter:
        model = with_adapter(folder, sources.folder(guest.learnt.base), reader.tokenizer).get_base_model()
    else:
        model = load_whole(folder)
        label = find_label(model.config, guest.reward.label if isinstance(guest.reward, Classifier) else None)
    place_whole(model, device, guest.storage)
    return reader, VisitingClassifier(model, device, label=label, offset=read_offset(folder))


@dataclass(frozen=True)
class RuleScorer:
    chat: Chat
    rule: RunningRule
    at_once: int
    """Its time limit is for one call, so an evaluation must not make larger ones than training does."""

    def __call__(self, episodes: Sequence[Episode], state: TrainerState) -> Tensor:
        attempts = [Attempt(each.source, self.chat.reply_text(each.reply), each.reply.tolist()) for each in episodes]
        calls = (attempts[start : start + self.at_once] for start in range(0, len(attempts), self.at_once))
        return torch.tensor([score for call in calls for score in self.rule.score(call, state)])


class Rewards:
    """All of a stage's. Its guests are loaded first, while each has the card to itself."""

    def __init__(self, sources: Sources, judges: Sequence[Judge]) -> None:
        self._sources, self._judges = sources, judges
        self._given = sources.lineage.rewards(sources.context.order.index)
        self._guests = {judge: invite(sources, judge) for judge in judges if judge.guest}
        self.scorers: list[Scorer] = []

    def attach(self, backbone: Backbone, chat: Chat, resources: ExitStack, rules_at_once: int) -> None:
        judges = iter(self._judges)
        for reward in self._given:
            if isinstance(reward, Rule):
                rule = resources.enter_context(RunningRule(reward, self._sources.context.order.inputs.rules))
                self.scorers.append(RuleScorer(chat, rule, rules_at_once))
            elif (judge := next(judges)).guest:
                self.scorers.append(GuestScorer(backbone, chat, *self._guests[judge]))
            else:
                self.scorers.append(AdapterScorer.load(self._sources, judge, backbone, chat))

    def adapter_for_a_critic(self) -> AdapterScorer | None:
        """The first that reads the policy's own tokens."""
        return next((one for one in self.scorers if isinstance(one, AdapterScorer) and not one.reader), None)

    def each(self, episodes: Sequence[Episode], state: TrainerState = AT_START) -> Tensor:
        """[rewards, episodes], before their weights."""
        scores = torch.empty(len(self.scorers), len(episodes))
        for row, scorer in zip(scores, self.scorers, strict=True):
            row.copy_(scorer(episodes, state))
        if not scores.isfinite().all():
            raise JobError("The reward model gave a score that is NaN or infinite. Use a wider precision.")
        return scores

    def total(self, scores: Tensor, which: slice = slice(None)) -> Tensor:
        """The weighted sum of some of `each`'s rows."""
        return torch.tensor([reward.weight for reward in self._given[which]]) @ scores[which]
