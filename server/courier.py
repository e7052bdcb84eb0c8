"""Takes notices from the outbox to the webhook, in a thread of its own in the API's process."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

import httpx
import standardwebhooks

from onecard.server.notices import payload
from onecard.store.card import read_readings
from onecard.store.errors import NotFound
from onecard.store.store import Store
from onecard.store.webhook import MOST_TRIES, OutboxRow, WebhookRow

POLL_SECONDS = 1
ANSWER_SECONDS = 10
LOOPBACK = ("127.0.0.1", "::1", "localhost")

log = logging.getLogger(__name__)


def deliver_forever(store: Store) -> NoReturn:
    while True:
        try:
            while deliver_next(store, time.time()):
                pass
        except Exception:  # A full disk or a busy database passes, and the thread has to outlast it.
            log.exception("The webhook's outbox cannot be used now.")
            time.sleep(ANSWER_SECONDS)
        time.sleep(POLL_SECONDS)


def deliver_next(store: Store, now: float) -> bool:
    """Whether a notice was due."""
    store.webhook.collect(*read_readings(store.home))
    if (message := store.webhook.due(now)) is None:
        return False
    with suppress(NotFound):
        error = post(store.webhook.get(), message)
        store.webhook.record_try(message.id, error, now)
        if error:
            log.warning(
                "The webhook did not take %s, on try %d of %d. %s", message.id, message.tries + 1, MOST_TRIES, error
            )
    return True


def post(hook: WebhookRow, message: OutboxRow) -> str | None:
    """What went wrong, in words that hold neither the URL nor the answer: a Slack URL is itself a secret."""
    body, now = payload(message.notice), datetime.now(UTC).replace(microsecond=0)
    headers = {
        "content-type": "application/json",
        "webhook-id": message.id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": standardwebhooks.Webhook(hook.secret).sign(message.id, now, body),
    }
    try:
        status = asyncio.run(_status_of_post(httpx.URL(hook.url), headers, body))
    except TimeoutError:
        return f"It did not answer within {ANSWER_SECONDS:g} s."
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        return f"It could not be reached ({type(error).__name__}). Check the URL, the network and its certificate."
    if httpx.codes.is_redirect(status):
        return f"It answered {status}, and redirects are not followed. Set the URL that it leads to."
    return None if httpx.codes.is_success(status) else f"It answered {status}."


async def _status_of_post(url: httpx.URL, headers: dict[str, str], body: bytes) -> int:
    """One deadline covers all of it, since httpx's own begin again with each byte. The answer's body is not read."""
    async with (
        asyncio.timeout(ANSWER_SECONDS),
        httpx.AsyncClient(timeout=None, trust_env=url.host not in LOOPBACK) as client,
        client.stream("POST", url, headers=headers, content=body) as response,
    ):
        return response.status_code
