"""A notice as the webhook's receiver gets it: a Standard Webhooks payload, which is also a Slack message."""

import json
import re
from datetime import UTC, datetime
from html import escape

from onecard.store.card import LOCAL
from onecard.store.webhook import Notice

LONGEST_QUOTE = 200
# Chat programs find mentions, channels, emoji and bare links by these, whatever else is switched off.
LIVE = re.compile(r"[@#:.\]](?=\S)")
BREAK = "\N{ZERO WIDTH SPACE}"

TEXTS = {
    "job.succeeded": "{id} ({name}, by {owner}) has succeeded.",
    "job.failed": "{id} ({name}, by {owner}) has failed. Its owner can see why with: onecard status {id}",
    "card.lost": "The card ({name}) is lost, so jobs wait until it is back. {cause}",
    "card.back": "The card ({name}) is back.",
    "webhook.test": "This is a test of onecard's webhook.",
}
IN_A_CLUSTER = {
    "card.lost": "The card {id} ({name}) is lost, so it gets no job until it is back. {cause}",
    "card.back": "The card {id} ({name}) is back.",
}


def payload(notice: Notice) -> bytes:
    words = notice.data | {"name": notice.data.get("name") or notice.data.get("model")}
    texts = TEXTS if notice.data.get("id") == LOCAL else TEXTS | IN_A_CLUSTER
    body = {
        "type": notice.type,
        "timestamp": datetime.fromtimestamp(notice.time, UTC).isoformat(),
        "data": notice.data,
        "text": texts[notice.type].format_map({key: _inert(value or "") for key, value in words.items()}),
        "mrkdwn": False,
    }
    return json.dumps(body).encode()


def _inert(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text[:LONGEST_QUOTE])
    return escape(LIVE.sub(rf"\g<0>{BREAK}", printable), quote=False)
