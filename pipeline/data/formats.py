"""A record's cells to a row. Every known layout is read as an opening (the turns before the reply) and its replies."""

import re
from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from operator import eq

from onecard.pipeline.data.cells import SURROGATE, Cells, as_text, folded
from onecard.pipeline.data.columns import FIELDS, SUMMARY_COLUMNS, Fields, Unusable
from onecard.pipeline.data.messages import (
    is_transcript,
    read_history,
    read_messages,
    read_transcript,
    refuse_attachments,
)
from onecard.pipeline.data.rows import Conversation, Message, Messages, Pair, Prompt, Row, Text
from onecard.pipeline.errors import JobError
from onecard.pipeline.spec import DataKind

_REQUEST_FIELDS = ("instruction", "prompt", "input", "context", "options")
_VERDICT_COLUMNS = {"label", "winner", "preference", "preferred", "choice"}
_MESSAGES_AS_TEXT = re.compile(r"""(?s)\[?\{.*["'](role|from)["']: ?["'](user|human|assistant|gpt)["']""")
_PROSE = re.compile(r"[^\W\d]\W? [^\W\d]|[^\x00-\x7f]{4}")
# Up to the last line break, or else the last sentence's end, or else the last of three or more whole words.
_IMPLIED_PROMPT = re.compile(r"(?s).*\n|.*(?:[.?!:](?= )|[\u3002\uff1f\uff01\uff1a])|(?:\S+ +){2}.*\S(?= )")


class Parts:
    """What the kinds of row have in common. An upload tries each record as every kind, and works these out once."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields

    @cached_property
    def listed(self) -> str | None:
        return _listed(self.fields)

    @cached_property
    def opening(self) -> Messages:
        return _opening(self.fields, self.listed)

    @cached_property
    def chosen(self) -> Messages:
        return _side(self.fields, "chosen", _without_reply(self.opening))

    @cached_property
    def prompt(self) -> Messages:
        # The chosen side may hold the prompt, or more of it than the other columns do.
        return _checked_prompt(self.fields, _without_reply(self.chosen if "chosen" in self.fields else self.opening))


def to_prompt(parts: Parts) -> Prompt:
    return Prompt(parts.prompt, conversational=bool(parts.listed) or _chosen_lists_the_prompt(parts.fields))


def to_conversation(parts: Parts) -> Conversation | Text:
    fields = parts.fields
    if "text" in fields:
        return Text(_checked_text(fields.text("text")))
    messages, prompt = parts.opening, parts.prompt
    _refuse_unasked_options(fields)
    if messages and messages[-1].role == "assistant":
        if "response" in fields and fields.value("response") != messages[-1].content:
            raise Unusable(f"The row has a reply besides that in its messages. {fields.advice({'response': ''})}")
    elif "response" in fields:
        messages = _side(fields, "response", prompt)
    elif "chosen" in fields:
        messages = parts.chosen
    else:
        raise Unusable("The messages end with no reply.") if "messages" in fields else fields.missing("response")
    return Conversation(_checked(messages))


def to_pair(parts: Parts) -> Pair:
    fields = parts.fields
    if "chosen" not in fields:
        raise fields.missing("chosen")
    _refuse_unasked_options(fields)
    chosen, rejected = _checked(parts.chosen), _checked(_side(fields, "rejected", _without_reply(parts.opening)))
    if "chosen" not in fields.mapping and "completion_a" in fields.cells and _VERDICT_COLUMNS & fields.cells.keys():
        advice = fields.advice({"chosen": "completion_a"})
        raise JobError(f"Another column seems to say which reply won. Put every winner in 'completion_a'. {advice}")
    if chosen[:-1] != rejected[:-1]:
        raise Unusable("The chosen and rejected sides differ before their last replies.")
    if chosen[-1] == rejected[-1]:
        raise Unusable("The chosen and rejected replies are the same.")
    prompt = chosen[:-1]
    if all(turn.role == "system" for turn in prompt) and _gives_no_prompt(fields):
        # Templates demand a user's turn. With an empty one, a reply is scored at the same closing tokens as in PPO.
        prompt += (Message("user", ""),)
    else:
        prompt = _checked_prompt(fields, prompt)
    return Pair(prompt, chosen[-1].content, rejected[-1].content)


CONVERTERS: dict[DataKind, Callable[[Parts], Row]] = {
    "sft": to_conversation,
    "preference": to_pair,
    "prompts": to_prompt,
}


def flatten(cells: Cells) -> Cells:
    """Turns a summarize-from-feedback comparison into a plain pair."""
    if not cells.keys() >= SUMMARY_COLUMNS:
        return cells
    match cells["info"], cells["summaries"], as_text(cells["choice"]):
        case dict(info), [dict(first), dict(second)], "0" | "1" as choice:
            labels = {"subreddit": "SUBREDDIT: r/", "title": "TITLE: ", "post": "POST: ", "article": "ARTICLE: "}
            texts = {name: as_text(value) for name, value in folded(info).items()}
            if texts.get("post") or texts.get("article"):
                parts = [label + texts[name] for name, label in labels.items() if texts.get(name)]
                sides = (first, second) if choice == "0" else (second, first)
                chosen, rejected = (folded(side).get("text") for side in sides)
                return {"prompt": "\n\n".join([*parts, "TL;DR:"]), "chosen": chosen, "rejected": rejected}
    raise Unusable("A comparison needs a post or article in 'info', two 'summaries', and a 'choice' of 0 or 1.")


def _listed(fields: Fields) -> str | None:
    """The field that holds the opening as messages, if one does."""
    if "messages" in fields:
        return "messages"
    return next((name for name in ("prompt", "input") if isinstance(fields.value(name), list | dict)), None)


def _chosen_lists_the_prompt(fields: Fields) -> bool:
    return isinstance(value := fields.value("chosen"), list) and _has_user(read_messages(value))


def _opening(fields: Fields, listed: str | None) -> Messages:
    """The system turn, the history, and then the row's messages or the one request that its text columns make up."""
    refuse_attachments(fields.cells)
    parts = {name: fields.text(name) for name in _REQUEST_FIELDS if name in fields.columns and name != listed}
    history = _history(fields) if "history" in fields else ()
    if listed:
        turns = read_messages(fields.value(listed))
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
    if "system" in fields and (system := Message("system", fields.text("system"))) not in turns:
        return (system, *history, *turns)
    return history + turns


def _history(fields: Fields) -> Messages:
    try:
        return read_history(fields.value("history"))
    except Unusable as reason:
        raise Unusable(f"The history is not a list of turns. {reason} {fields.advice({'history': ''})}") from reason


def _side(fields: Fields, field: str, opening: Messages) -> Messages:
    """The whole conversation that ends with this field's reply. The field may repeat the opening, or not."""
    value = fields.value(field)
    if value is None:
        raise fields.missing(field)
    if not isinstance(value, str):
        turns = read_messages(value)
    elif field != "response" and is_transcript(value):
        turns = tuple(read_transcript(value))
    elif not _has_user(opening) and (request := _implied_prompt(fields)):
        turns = (Message("user", request), Message("assistant", value.removeprefix(request)))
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


def _implied_prompt(fields: Fields) -> str:
    """TRL's implicit prompt: how both sides start. A word or two in common is chance."""
    chosen, rejected = (as_text(fields.value(side)).rstrip()[:-1] for side in ("chosen", "rejected"))
    shared = sum(takewhile(bool, map(eq, chosen, rejected)))
    found = _IMPLIED_PROMPT.match(chosen[:shared])
    return found[0] if found and found[0].strip() and _gives_no_prompt(fields) else ""


def _gives_no_prompt(fields: Fields) -> bool:
    """As against a prompt that is empty in this row, or that is in a column we do not know."""
    if fields.empty_columns("prompt"):
        return False
    for name in () if "prompt" in fields.mapping else fields.unused:
        value = fields.cells[name]
        if _PROSE.search(as_text(value)) or (isinstance(value, list) and isinstance(value[0], dict)):
            advice = fields.advice({"prompt": name})
            raise JobError(f'{name!r} could be the prompt. {advice} If the pairs have none, give {{"prompt": ""}}.')
    return True


def _refuse_unasked_options(fields: Fields) -> None:
    """A reply to a multiple-choice question means nothing without its options. A `prompt` is taken to have them."""
    options = [name for name in fields.unused if name in FIELDS["options"] and "options" not in fields.mapping]
    if options and fields.columns.get("prompt") != "prompt" and not _listed(fields):
        advice = fields.advice({"options": options[0]})
        raise Unusable(f'{options[0]!r} could be part of the question. {advice} If it is not, give {{"options": ""}}.')


def _checked_prompt(fields: Fields, messages: Messages) -> Messages:
    if not _has_user(messages):
        raise Unusable("The messages have no user's turn.") if "messages" in fields else fields.missing("prompt")
    if messages[-1].role != "user":
        raise Unusable("The last reply does not follow a user's turn.")
    return _checked(messages)


def _checked(messages: Messages) -> Messages:
    for turn in messages:
        _checked_text(turn.content, turn.role)
    return messages


def _checked_text(text: str, role: str = "") -> str:
    if not text or text.isspace():
        fault = "is empty"
    elif not text.isascii() and SURROGATE.search(text):
        fault = "holds half a character (a lone surrogate escape)"
    elif text[0] in "[{" and _MESSAGES_AS_TEXT.match(text):
        raise Unusable("A cell holds messages written out as text. Export them as JSON Lines, with real lists.")
    else:
        return text
    raise Unusable(f"The {role}'s turn {fault}." if role else f"The text {fault}.")


def _without_reply(messages: Messages) -> Messages:
    end = len(messages)
    while end and messages[end - 1].role == "assistant":
        end -= 1
    return messages[:end]


def _has_user(messages: Messages) -> bool:
    return "user" in [turn.role for turn in messages]
