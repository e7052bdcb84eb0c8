"""A record's cells to a row. Every known layout is read as an opening (the turns before the reply) and its replies."""

import re
from collections.abc import Callable, Iterator
from typing import Literal

from onecard.pipeline.data.columns import Fields, Unusable, as_text, is_filled
from onecard.pipeline.data.files import Cells, fold, quoted
from onecard.pipeline.data.rows import Conversation, Message, Messages, Pair, Prompt, Row
from onecard.pipeline.errors import JobError
from onecard.pipeline.spec import DataKind

_REQUEST_FIELDS = ("instruction", "prompt", "input", "context", "options")
_SUMMARY_COLUMNS = {"info", "summaries", "choice"}
_VERDICT_COLUMNS = {"label", "winner", "preference", "preferred", "choice"}
_ATTACHMENTS = ("tools", "functions", "tool_calls", "function_call", "image", "images", "audio", "video")
_ROLES: dict[str, Literal["system", "user", "assistant"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
_HUMAN = re.compile(r"(?:\A\s*|\r?\n\r?\n)Human: ?")
_ASSISTANT = re.compile(r"\r?\n\r?\nAssistant: ?")
_MESSAGES_AS_TEXT = re.compile(r"""(?s)\[?\{.*["'](role|from)["']: ?["'](user|human|assistant|gpt)["']""")
_SURROGATE = re.compile("[\ud800-\udfff]")


def to_prompt(fields: Fields) -> Prompt:
    messages = _without_reply(_opening(fields))
    if "chosen" in fields:  # It may hold the prompt, or more of it than the other columns do.
        messages = _without_reply(_side(fields, "chosen", messages))
    return Prompt(_checked_prompt(fields, messages))


def to_conversation(fields: Fields) -> Conversation:
    messages = _opening(fields)
    prompt = to_prompt(fields).messages
    if messages and messages[-1].role == "assistant":
        if "response" in fields and fields.value("response") != messages[-1].content:
            raise Unusable(f"The row has a reply besides that in its messages. {fields.advice({'response': ''})}")
    elif "response" in fields or "chosen" in fields:
        messages = _side(fields, "response" if "response" in fields else "chosen", prompt)
    else:
        raise Unusable("The messages end with no reply.") if "messages" in fields else fields.missing("response")
    return Conversation(_checked(messages))


def to_pair(fields: Fields) -> Pair:
    opening = _without_reply(_opening(fields))
    chosen, rejected = (_checked(_side(fields, side, opening)) for side in ("chosen", "rejected"))
    if "chosen" not in fields.mapping and "completion_a" in fields.cells and _VERDICT_COLUMNS & fields.cells.keys():
        advice = fields.advice({"chosen": "completion_a"})
        raise JobError(f"Another column seems to say which reply won. Put every winner in 'completion_a'. {advice}")
    if chosen[:-1] != rejected[:-1]:
        raise Unusable("The chosen and rejected sides differ before their last replies.")
    if chosen[-1] == rejected[-1]:
        raise Unusable("The chosen and rejected replies are the same.")
    return Pair(_checked_prompt(fields, chosen[:-1]), chosen[-1].content, rejected[-1].content)


CONVERTERS: dict[DataKind, Callable[[Fields], Row]] = {
    "sft": to_conversation,
    "preference": to_pair,
    "prompts": to_prompt,
}


def flatten(cells: Cells) -> Cells:
    """Turns a summarize-from-feedback comparison into a plain pair."""
    if not cells.keys() >= _SUMMARY_COLUMNS:
        return cells
    match cells:
        case {"info": dict(info), "summaries": [{"text": first}, {"text": second}], "choice": "0" | "1" as choice}:
            labels = {"subreddit": "SUBREDDIT: r/", "title": "TITLE: ", "post": "POST: ", "article": "ARTICLE: "}
            if as_text(info.get("post")) or as_text(info.get("article")):
                parts = [label + text for key, label in labels.items() if (text := as_text(info.get(key)))]
                chosen, rejected = (first, second) if choice == "0" else (second, first)
                return {"prompt": "\n\n".join([*parts, "TL;DR:"]), "chosen": chosen, "rejected": rejected}
    raise Unusable("A comparison needs a post or article in 'info', two 'summaries', and a 'choice' of 0 or 1.")


def _opening(fields: Fields) -> Messages:
    """The system turn, the history, and then the row's messages or the one request that its text columns make up."""
    _refuse_attachments(fields.cells)
    listed = next((name for name in ("prompt", "input") if isinstance(fields.value(name), list | dict)), None)
    listed = "messages" if "messages" in fields else listed
    parts = {name: fields.text(name) for name in _REQUEST_FIELDS if name in fields and name != listed}
    history = _history(fields.value("history"))
    if listed:
        turns = _messages(fields.value(listed))
        if extra := [name for name, text in parts.items() if not any(text in turn.content for turn in turns)]:
            advice = fields.advice(dict.fromkeys(extra, ""))
            raise Unusable(f"The {extra[0]} is not in the messages. Move it there, or leave it out. {advice}")
    elif "instruction" in parts or "prompt" in parts:
        turns = (Message("user", "\n\n".join(dict.fromkeys(parts.values()))),)
    elif parts or history:
        # These only go with a request, which must be empty or have a name that we do not know.
        raise fields.missing("prompt")
    else:
        turns = ()
    system = Message("system", fields.text("system"))
    return (system, *history, *turns) if system.content and system not in turns else history + turns


def _side(fields: Fields, field: str, opening: Messages) -> Messages:
    """The whole conversation that ends with this field's reply. The field may repeat the opening, or not."""
    value = fields.value(field)
    if value is None:
        raise fields.missing(field)
    if not isinstance(value, str):
        turns = _messages(value)
    elif field != "response" and _HUMAN.match(value) and _ASSISTANT.search(value):
        turns = tuple(_transcript(value))
    else:
        turns = (Message("assistant", value),)
    if _has_user(turns):
        repeated = set(turns)
        opening = tuple(turn for turn in opening if turn not in repeated)
        if _has_user(opening):
            advice = fields.advice({"prompt": ""})
            raise Unusable(f"The prompt differs from the one in {fields.columns[field]!r}. {advice}")
    if not turns or turns[-1].role != "assistant":
        raise Unusable(f"{fields.columns[field]!r} does not end with the assistant's reply.")
    return opening + turns


def _transcript(text: str) -> Iterator[Message]:
    """HH-RLHF's layout. A second "Assistant:" in a row is something that the model wrote, so it stays in the reply."""
    for exchange in _HUMAN.split(text)[1:]:
        request, *reply = _ASSISTANT.split(exchange, maxsplit=1)
        yield Message("user", request)
        yield from (Message("assistant", content) for content in reply)


def _history(value: object) -> Messages:
    if value in (None, "[]"):  # The second is an empty list in a CSV cell.
        return ()
    turns: list[Message] = []
    for exchange in value if isinstance(value, list) else [value]:
        match exchange:
            case [str(request), str(reply)]:
                turns += Message("user", request), Message("assistant", reply)
            case _:
                turns.append(_message(exchange))
    return tuple(turns)


def _messages(value: object) -> Messages:
    if isinstance(value, dict):
        _refuse_attachments(value)
        value = value.get("messages", [value])
    turns = map(_message, value if isinstance(value, list) else [value])
    return tuple(turn for turn in turns if turn.role != "system" or turn.content.strip())


def _message(value: object) -> Message:
    if not isinstance(value, dict) or not isinstance(speaker := value.get("role") or value.get("from"), str):
        raise Unusable("Messages must be JSON objects with 'role' and 'content', or with 'from' and 'value'.")
    _refuse_attachments(value)
    if fold(speaker) not in _ROLES:
        raise Unusable(f"The role {quoted([speaker])} is not supported. Use system, user or assistant.")
    if value.get("weight") in ("0", "0.0"):
        raise Unusable("A message has weight 0, but every reply is learnt. Remove the weight or the message.")
    return Message(_ROLES[fold(speaker)], _content(value.get("content") or value.get("value") or ""))


def _content(value: object) -> str:
    texts = []
    for part in value if isinstance(value, list) else [value]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise Unusable("A message holds something other than text, such as an image.")
    return "".join(texts)


def _refuse_attachments(cells: Cells) -> None:
    if found := [name for name in _ATTACHMENTS if name in cells and is_filled(cells[name])]:
        raise Unusable(f"The row has {quoted(found)}. Tool calls, images and other media are not supported.")


def _checked_prompt(fields: Fields, messages: Messages) -> Messages:
    if not _has_user(messages):
        raise Unusable("The messages have no user's turn.") if "messages" in fields else fields.missing("prompt")
    if messages[-1].role != "user":
        raise Unusable("The last reply does not follow a user's turn.")
    return _checked(messages)


def _checked(messages: Messages) -> Messages:
    for turn in messages:
        if not turn.content.strip():
            raise Unusable(f"The {turn.role}'s turn is empty.")
        if _SURROGATE.search(turn.content):
            raise Unusable(f"The {turn.role}'s turn holds half a character (a lone surrogate escape).")
        if _MESSAGES_AS_TEXT.match(turn.content):
            raise Unusable("A cell holds messages written out as text. Export them as JSON Lines, with real lists.")
    return messages


def _without_reply(messages: Messages) -> Messages:
    end = len(messages)
    while end and messages[end - 1].role == "assistant":
        end -= 1
    return messages[:end]


def _has_user(messages: Messages) -> bool:
    return any(turn.role == "user" for turn in messages)
