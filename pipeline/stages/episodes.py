"""A prompt and the reply that was sampled for it, as the loss, a reward model and a person each read them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from onecard.pipeline.data.chat import Chat
from onecard.pipeline.data.examples import Example
from onecard.pipeline.data.rows import Message, Prompt
from onecard.pipeline.data.tokens import Ids, Tokens
from onecard.pipeline.model.classifier import Reader
from onecard.pipeline.model.sampling import NO_NUMBERS, Reply
from onecard.pipeline.protocol import Sample


@dataclass(frozen=True, eq=False)
class Episode:
    source: Prompt
    prompt: Ids
    reply: Ids
    logprobs: Tensor = NO_NUMBERS
    """Of each token of the reply, as it was sampled."""
    values: Tensor = NO_NUMBERS

    @property
    def actions(self) -> Tokens:
        """Every token of the reply is an action, the end token too."""
        return Tokens.predicting(np.concatenate([self.prompt, self.reply]), len(self.prompt))

    def sample(self, chat: Chat, score: float | None) -> Sample:
        return Sample(prompt=self.source.messages[-1].content, reply=chat.reply_text(self.reply), score=score)

    def as_read(self, chat: Chat, reader: Reader | None) -> Tokens:
        """By a reward model: as text if it has a reader of its own, and else as the policy's own tokens."""
        if reader is None:
            return Tokens.read_at_end(chat.finish(self.prompt, self.reply))
        conversation = (*self.source.messages, Message("assistant", chat.reply_text(self.reply)))
        return reader.encode(conversation, chat.decode(self.actions.ids))


def episodes_of(examples: Sequence[Example], replies: Iterable[Reply]) -> list[Episode]:
    asked = [(example.source, example.rows[0].ids) for example in examples if isinstance(example.source, Prompt)]
    return [Episode(source, prompt, *reply) for (source, prompt), reply in zip(asked, replies, strict=True)]
