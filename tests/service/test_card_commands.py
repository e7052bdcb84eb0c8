"""The commands that must look at every card of a cluster, and not only at the first."""

from typer.testing import CliRunner

from onecard.client.api import Client
from onecard.client.cli import app
from onecard.client.credentials import Credentials
from tests.service.harness import wait_for
from tests.service.in_process import api
from tests.service.seven_b import queue
from tests.service.test_cards import LARGE, ONE_STAGE, SMALL, cards  # noqa: F401 - A fixture.
from tests.service.test_turns import training


def test_reserve_queue_and_drain_see_the_second_card(store, cards, monkeypatch):  # noqa: F811
    client = Client(Credentials("http://127.0.0.1", "unused"))
    client._http = api(store)
    monkeypatch.setattr("onecard.client.turn_commands.connect", lambda: client)

    def onecard(*arguments):
        return CliRunner().invoke(app, arguments, catch_exceptions=False).output

    with cards(LARGE, SMALL) as (_, second):
        wait_for(lambda: len(list(client.gpus())) == 2)
        assert "on box:1 for admin" in onecard("reserve", "1MiB", "--card=box:1")
        job = queue(store, ONE_STAGE)
        training(second, 1)
        assert all(words in onecard("queue") for words in ("running on box:1", "GiB on box:1"))
        assert f"{job.id} leaves the card" in onecard("drain")
        assert client.job(job.id)["status"] == "queued"
