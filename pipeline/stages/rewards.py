"""Where an episode's score comes from: the job's own reward adapter, or a classifier that visits the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from onecard.pipeline.data.chat import Chat
from onecard.pipeline.data.rows import Message, Messages
from onecard.pipeline.data.tokens import Ids, Tokens
from onecard.pipeline.memory.workload import Guest
from onecard.pipeline.model.adapter_files import load_adapter, read_offset
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.model.classifier import VisitingClassifier, find_label
from onecard.pipeline.model.loading import load_stock, load_tokenizer
from onecard.pipeline.model.placing import place_whole
from onecard.pipeline.model.reloading import with_adapter
from onecard.pipeline.model.roles import Head, Role
from onecard.pipeline.spec import Ppo
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.training import ADAPTER


@dataclass(frozen=True, eq=False)
class Episode:
    messages: Messages
    prompt: Ids
    reply: Ids

    @property
    def actions(self) -> Tokens:
        """Every token of the reply is an action, the end token too."""
        return Tokens.predicting(np.concatenate([self.prompt, self.reply]), len(self.prompt))


class Scorer(Protocol):
    def __call__(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes], on the host."""


@dataclass(frozen=True)
class AdapterScorer:
    backbone: Backbone
    chat: Chat
    role: Role
    head: Head

    def __call__(self, episodes: Sequence[Episode]) -> Tensor:
        rows = [Tokens.read_at_end(self.chat.finish(episode.prompt, episode.reply)) for episode in episodes]
        return torch.cat(self.backbone.measure(self.role, rows, lambda _, states: self.head(states)))


@dataclass(frozen=True)
class ClassifierScorer:
    backbone: Backbone
    chat: Chat
    classifier: VisitingClassifier

    def __call__(self, episodes: Sequence[Episode]) -> Tensor:
        texts = [self.chat.decode(episode.actions.ids) for episode in episodes]
        conversations = [
            (*episode.messages, Message("assistant", self.chat.reply_text(episode.reply))) for episode in episodes
        ]
        with self.backbone.residency.making_room():
            return self.classifier.score(conversations, texts, self.backbone.plan.tokens_per_pass)


def own_reward(context: Context, base: str) -> tuple[Role, Head]:
    saved = load_adapter(context.source(("reward",)) / ADAPTER, base)
    assert saved.head is not None
    return saved.role, saved.head


def invite(context: Context, stage: Ppo, guest: Guest) -> VisitingClassifier:
    """Loaded on the device, where it is quantised, and left waiting on the host."""
    device, location = context.device, context.order.inputs.models[guest.name]
    if stage.reward:
        model = load_stock(AutoModelForSequenceClassification, location)
        tokenizer, label, offset = load_tokenizer(location), find_label(model.config, stage.reward.label), 0.0
    else:
        folder = context.source(("reward",)) / ADAPTER
        model = with_adapter(folder, location).get_base_model()
        tokenizer, label, offset = load_tokenizer(str(folder)), 0, read_offset(folder)
    place_whole(model, device, quantized=guest.quantized)
    return VisitingClassifier(model, tokenizer, device, label=label, offset=offset)
