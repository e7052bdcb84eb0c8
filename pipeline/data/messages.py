"""The ways in which files write turns: lists of messages, histories and transcripts."""

import re
from collections.abc import Iterator
from typing import Literal

from onecard.pipeline.data.cells import Cells, as_text, fold, folded, is_filled, quoted
from onecard.pipeline.data.columns import Unusable
from onecard.pipeline.data.rows import Message, Messages

_ATTACHMENTS = {"tools", "functions", "tool_calls", "function_call", "image", "images", "audio", "video"}
_THOUGHTS = "reasoning_content", "reasoning", "thinking"
_ROLES: dict[str, Literal["system", "user", "assistant"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
_FIRST_HUMAN = re.compile(r"\s*Human: ?")
# `re` skips ahead to the characters that a pattern can start with, but cannot tell them if it starts with `\r?`.
_HUMAN = re.compile(r"(?:\r\n|\n)\r?\nHuman: ?")
_ASSISTANT = re.compile(r"(?:\r\n|\n)\r?\nAssistant: ?")


def is_transcript(text: str) -> bool:
    return bool(_FIRST_HUMAN.match(text) and _ASSISTANT.search(text))


def read_transcript(text: str) -> Iterator[Message]:
    """HH-RLHF's layout. A second "Assistant:" in a row is something that the model wrote, so it stays in the reply."""
    for exchange in _HUMAN.split(_FIRST_HUMAN.sub("", text, count=1)):
        request, *reply = _ASSISTANT.split(exchange, maxsplit=1)
        yield Message("user", request)
        yield from (Message("assistant", content) for content in reply)


def read_history(value: object) -> Messages:
    if value in (None, "[]"):  # The second is an empty list in a CSV cell.
        return ()
    turns: list[Message] = []
    for exchange in value if isinstance(value, list) else [value]:
        match exchange:
            case [request, reply] if not isinstance(request, dict):
                turns += Message("user", as_text(request)), Message("assistant", as_text(reply))
            case _:
                turns.append(_message(exchange))
    return tuple(turns)


def read_messages(value: object) -> Messages:
    if isinstance(value, dict):
        cells = folded(value)
        refuse_attachments(cells)
        value = cells.get("messages", [value])
    turns = map(_message, value if isinstance(value, list) else [value])
    return tuple(turn for turn in turns if turn.role != "system" or turn.content.strip())


def _message(value: object) -> Message:
    cells = folded(value) if isinstance(value, dict) else {}
    if not isinstance(speaker := cells.get("role") or cells.get("from"), str):
        raise Unusable("Messages must be JSON objects with 'role' and 'content', or with 'from' and 'value'.")
    refuse_attachments(cells)
    if (role := _ROLES.get(fold(speaker))) is None:
        raise Unusable(f"The role {quoted([speaker])} is not supported. Use system, user or assistant.")
    if cells.get("weight") in (0, "0"):
        raise Unusable("A message has weight 0, but every reply is learnt. Remove the weight or the message.")
    if found := [name for name in _THOUGHTS if name in cells and is_filled(cells[name])]:
        raise Unusable(
            f"A message has {quoted(found)}, which would not be learnt. Put it in the content, or remove it."
        )
    if not (is_filled(content := cells.get("content")) or is_filled(content := cells.get("value"))):
        content = ""
    return Message(role, as_text(content) or _content(content))


def _content(value: object) -> str:
    texts = []
    for part in value if isinstance(value, list) else [value]:
        match folded(part) if isinstance(part, dict) else part:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise Unusable("A message holds something other than text, such as an image.")
    return "".join(texts)


def refuse_attachments(cells: Cells) -> None:
    if found := [name for name in cells if name in _ATTACHMENTS and is_filled(cells[name])]:
        raise Unusable(f"The row has {quoted(found)}. Tool calls, images and other media are not supported.")
