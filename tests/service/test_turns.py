"""A real worker, queue and API: giving way, the order, the drain and reservations. Stages are short programs."""

import time

import pytest

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.footprint import GIB
from onecard.pipeline.protocol import EXIT_GAVE_WAY, Failed
from onecard.pipeline.spec import Lora
from onecard.store.card import Holder
from onecard.store.reservations import HOUR
from onecard.store.store import Store
from onecard.store.tables import UserRow
from tests.service.harness import detail, is_gone, wait_for
from tests.service.in_process import api
from tests.service.machine import Machine, end, held, notes, view, working
from tests.service.seven_b import SPEC, card, queue

TRAINING_WHEN_TOLD = f"""
import os, sys, time
while not os.path.exists('end'):
    if os.path.exists('training') and os.path.exists('give-way'): sys.exit({EXIT_GAVE_WAY})
    time.sleep(0.02)
os.remove('end')
"""
LARGE = SPEC.model_copy(update={"lora": Lora(rank=128)})


@pytest.fixture
def machine(store, quick_worker):
    store.queue.set_slice(0.1)
    with working(store, Machine(card(), TRAINING_WHEN_TOLD)) as machine:
        yield machine


@pytest.fixture
def ada(store):
    return api(store, store.users.add("ada"))


@pytest.fixture
def bob(store):
    return api(store, store.users.add("bob"))


def training(machine, number):
    (machine.stage(number).path / "training").touch()
    return machine.stage(number)


def job_of(folder):
    return folder.path.parent.name


def two_more_reviews(store, job):
    for _ in range(2):
        before = store.jobs.get(job.id).seconds_run
        wait_for(lambda before=before: store.jobs.get(job.id).seconds_run > before, seconds=20)


def order(client):
    return [job["id"] for job in client.get("/v1/queue").json()["data"]]


def reserve(client, gib, seconds=HOUR):
    return client.post("/v1/reservations", json={"bytes": int(gib * GIB), "seconds": seconds})


def ready(client):
    return [each["ready"] for each in client.get("/v1/gpu").json()["reservations"]]


def test_a_job_gives_way_only_in_its_training_or_between_stages_and_it_costs_no_try(store, machine, ada):
    long = queue(store)
    folder = machine.stage(1)
    short = queue(store, owner="ada")
    wait_for(folder.give_way.exists)
    store.jobs.apply(short.id, "pause")
    wait_for(lambda: not folder.give_way.exists())
    store.jobs.apply(short.id, "resume")
    wait_for(folder.give_way.exists)
    assert not is_gone(machine.process(1))

    training(machine, 1)
    assert job_of(machine.stage(2)) == short.id
    assert (view(store, long).stages[0].crashes, notes(store, long)) == (
        0,
        [f"The job gave way to {short.id}, of ada."],
    )
    wait_for(machine.stage(2).give_way.exists)
    end(machine.stage(2))
    assert machine.stage(3) == folder
    assert [stage.status for stage in view(store, short).stages] == ["succeeded", "queued"]
    assert Store(store.home).queue.standing().shares["ada"].seconds > 0.1


def test_nobody_gives_way_within_the_slice_or_to_a_job_that_could_not_start(store, machine, ada):
    machine.reading = card(taken=5)
    running = queue(store)
    folder = training(machine, 1)
    # The driver counts the stage too, and that part will be free.
    stage = Holder(pid=machine.process(1).pid, name="python", bytes=5 * GIB)
    machine.reading = card(taken=10).model_copy(update={"processes": (*card(taken=5).processes, stage)})
    assert "can have 6.0. Most is held by game (pid 4242, 5.0 GiB)" in held(store, queue(store, LARGE, owner="ada"))

    store.queue.set_slice(HOUR)
    small = queue(store, owner="ada")
    two_more_reviews(store, running)
    assert (len(machine.started), folder.give_way.exists()) == (1, False)
    machine.reading = card(taken=5)
    store.queue.set_slice(0.1)
    assert job_of(machine.stage(2)) == small.id


def test_places_and_starts_follow_the_policy_and_peoples_own_order(store, ada, bob):
    first, second, third = (queue(store, owner="ada").id for _ in range(3))
    late = queue(store, owner="bob")
    store.queue.set_slice(60)
    store.jobs.claim(first)
    assert order(bob) == [first, late.id, second, third]
    assert view(store, late).estimated_start_at == pytest.approx(time.time() + 60, abs=10)
    assert view(store, late).waiting_for == f"{first} to leave the card"

    assert "belongs to ada" in detail(bob.post("/v1/queue/order", json={"jobs": [late.id, third]}), 403)
    assert ada.post("/v1/queue/order", json={"jobs": [third]}).status_code == 204
    assert order(bob) == [first, late.id, third, second]
    assert [job["id"] for job in bob.get("/v1/queue", params={"after": late.id, "limit": 1}).json()["data"]] == [third]

    assert "Only an admin" in detail(ada.put(f"/v1/jobs/{second}/priority", json={"priority": 1}), 403)
    assert "Only an admin" in detail(ada.post("/v1/jobs?priority=1", json=SPEC.model_dump()), 403)
    assert api(store).put(f"/v1/jobs/{second}/priority", json={"priority": 1}).json()["queue_position"] == 1
    assert bob.put(f"/v1/jobs/{late.id}/priority", json={"priority": -1}).json()["queue_position"] == 3


def test_a_bulk_cancel_takes_all_or_nothing_and_only_ones_own(store, ada, bob):
    own, other = [queue(store, owner="ada").id for _ in range(3)], queue(store, owner="bob").id
    detail(ada.post("/v1/queue/cancel", json={"jobs": [own[0], other]}), 403)
    detail(ada.post("/v1/queue/cancel", json={"jobs": [own[0], "job-none"]}), 404)
    detail(ada.post("/v1/queue/cancel", json={}), 422)
    assert api(store).post("/v1/queue/cancel", json={"all": True}).json() == {"cancelled": []}
    assert ada.post("/v1/queue/cancel", json={"jobs": own[:1]}).json() == {"cancelled": own[:1]}
    assert ada.post("/v1/queue/cancel", json={"all": True}).json() == {"cancelled": own[1:]}
    assert order(ada) == [other]


def test_a_drain_empties_the_card_and_outlasts_the_worker(store, quick_worker, ada):
    job, machine = queue(store), Machine(card(), TRAINING_WHEN_TOLD)
    detail(ada.put("/v1/queue/drain"), 403)
    with working(store, machine):
        folder = training(machine, 1)
        api(store).put("/v1/queue/drain")
        assert held(store, job, "drained") == "the card, which admin has drained"
    with working(store, machine):
        reserve(ada, 0.1)
        wait_for(lambda: all(ready(ada)))
        assert (len(machine.started), view(store, job).estimated_start_at) == (1, None)
        api(store).delete("/v1/queue/drain")
        assert machine.stage(2) == folder


def test_fifty_jobs_that_wait_for_memory_hold_up_neither_a_start_nor_a_giving_way(store, machine, ada, bob):
    machine.reading = card(taken=5.4)
    large, small = (
        SPEC.model_copy(update={"stages": [SPEC.stages[0].model_copy(update={"max_length": length})]})
        for length in (4096, 64)
    )
    store.queue.set_slice(0.1)
    sweep = [queue(store, large, owner="ada") for _ in range(50)]
    running = queue(store, small, owner="bob")
    folder = machine.stage(1)
    assert folder.path.parent.name == running.id
    held(store, sweep[-1], "GPU memory")
    queue(store, small)
    wait_for(folder.give_way.exists)


def test_a_reservation_shrinks_the_job_is_counted_once_and_gives_its_memory_back(store, machine, ada, bob):
    machine.reading = card(taken=1)
    job = queue(store)
    folder = machine.stage(1)
    made = reserve(ada, 3).json()
    wait_for(folder.give_way.exists)
    assert ready(ada) == [False]
    training(machine, 1)
    assert machine.stage(2).read_order().card.budget_bytes == 7 * GIB
    assert ready(ada) == [True]
    assert "ada has reserved 3.0 GiB" in notes(store, job)[-1]

    machine.reading = card(taken=1 + 3)
    renewed = reserve(ada, 3, 2 * HOUR).json()
    machine.process(2).kill()
    assert machine.stage(3).read_order().card.budget_bytes == 7 * GIB
    assert (renewed["ready"], ada.delete(f"/v1/reservations/{made['id']}").status_code) == (True, 404)

    machine.reading = card(taken=1)
    detail(bob.delete(f"/v1/reservations/{renewed['id']}"), 403)
    ada.delete(f"/v1/reservations/{renewed['id']}")
    assert machine.stage(4).read_order().card.budget_bytes == 10 * GIB


def test_a_reservation_that_fits_beside_the_job_does_not_disturb_it(store, machine, ada):
    machine.reading = card(budget=8)
    job = queue(store)
    training(machine, 1)
    reserve(ada, 3)
    wait_for(lambda: all(ready(ada)))
    two_more_reviews(store, job)
    assert (len(machine.started), notes(store, job)) == (1, [])


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_large_reservation_pauses_the_job_until_it_expires(store, machine, ada, monkeypatch, device):
    on_cpu = {"device": "cpu", "host_bytes": None, "free_bytes": 30 * GIB, "host_free_bytes": 30 * GIB}
    machine.reading = card().model_copy(update=on_cpu if device == "cpu" else {})
    job = queue(store)
    training(machine, 1)
    made = reserve(ada, 10).json()
    assert "and can have 1.0. ada has reserved 10.0 GiB until" in held(store, job, "reserved memory")
    assert (ready(ada), view(store, job).estimated_start_at) == ([True], made["ends_at"])

    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + HOUR)
    assert machine.stage(2).read_order().card.budget_bytes == 11 * GIB
    assert ada.get("/v1/queue").json()["recent_seconds"]["ada"] == pytest.approx(HOUR * 10 / 11, rel=0.02)


def test_a_job_that_runs_out_of_memory_beside_a_reservation_waits_for_its_end(store, machine, ada):
    made = reserve(ada, 3).json()
    job = queue(store)
    end(machine.stage(1), Failed(message="Step 3 does not fit.", out_of_memory=True))
    held(store, job, "ran out of memory in what is left")
    ada.delete(f"/v1/reservations/{made['id']}")
    assert machine.stage(2).read_order().card.budget_bytes == 11 * GIB


def test_a_member_cannot_reserve_more_than_there_is_or_for_ever(store, ada, bob, monkeypatch):
    store.users.add("scraper")
    with pytest.raises(JobError, match="may run no jobs"):
        store.reservations.add(UserRow(name="scraper", admin=False, max_jobs=0), GIB, HOUR, card())
    assert "whole budget is 11.00 GiB" in detail(reserve(ada, 12), 422)
    assert reserve(ada, 8, 8 * HOUR).status_code == 201
    assert "all but 3.00 GiB" in detail(reserve(bob, 4), 409)
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + 7 * HOUR)
    assert "12 hours in any 24, and this would make 13.0" in detail(reserve(ada, 8, 6 * HOUR), 422)
    assert ready(ada) == [False]
    assert reserve(api(store), 3, 48 * HOUR).status_code == 201
    monkeypatch.setattr(time, "time", lambda: real_time() + 24 * HOUR)
    assert reserve(ada, 8, 8 * HOUR).status_code == 201


def test_the_commands_reach_a_real_server(server):
    made = server.cli("reserve", "1GiB", "--for", "1h30m")
    assert "1.00 GiB for admin" in made.stdout and "The memory is free." in made.stdout, made.stderr
    (reservation,) = server.client.gpu()["reservations"]
    try:
        assert reservation["ends_at"] - reservation["created_at"] == pytest.approx(1.5 * HOUR)
        server.client.drain()
        listing = server.cli("queue").stdout
        assert reservation["id"] in listing and "admin has drained" in listing
    finally:
        server.client.undrain()
        server.client.release(reservation["id"])
