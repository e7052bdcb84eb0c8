"""The three kinds of row that every file is read into."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: str


Messages = tuple[Message, ...]


@dataclass(frozen=True, slots=True)
class Conversation:
    """Has a user's turn, and ends with the assistant's."""

    messages: Messages


@dataclass(frozen=True, slots=True)
class Pair:
    """Two replies to a prompt that ends with the user's turn."""

    prompt: Messages
    chosen: str
    rejected: str


@dataclass(frozen=True, slots=True)
class Prompt:
    """Ends with the user's turn."""

    messages: Messages


Row = Conversation | Pair | Prompt
