"""A real worker, queue and API with several cards. The test sets their readings, and stages are short programs."""

from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.footprint import GIB
from onecard.pipeline.spec import parse_job
from onecard.store.fit import card_to_settle_for, kind_of
from onecard.worker.launcher import CardLost
from onecard.worker.local import fence
from onecard.worker.ray.on_node import with_share_of_host
from tests.service.harness import detail, wait_for
from tests.service.in_process import api
from tests.service.machine import Machine, end, held, notes, view, working
from tests.service.seven_b import FACTS, SPEC, STAGES, card, queue
from tests.service.test_turns import TRAINING_WHEN_TOLD, job_of, training, two_more_reviews

SMALL = card()
LARGE = card().model_copy(
    update={
        "name": "4090",
        "capability": (8, 9),
        **dict.fromkeys(["budget_bytes", "total_bytes", "free_bytes"], 24 * GIB),
    }
)
ONE_STAGE = SPEC.model_copy(update={"stages": SPEC.stages[:1]})


@dataclass
class Rack:
    machines: dict
    fence = staticmethod(fence)

    def launchers(self):
        return self.machines.copy()


@pytest.fixture
def cards(store, quick_worker):
    for name in ("research", "evals"):
        store.users.add(name)
    api(store)

    @contextmanager
    def cards(*readings, **safeguards):
        machines = {f"box:{index}": Machine(one, TRAINING_WHEN_TOLD) for index, one in enumerate(readings)}
        with working(store, Rack(machines), **safeguards):
            yield list(machines.values())

    return cards


def test_people_get_a_card_each_before_anyone_gets_two_and_the_api_shows_who_has_which(store, cards):
    sweep, late = [queue(store, ONE_STAGE, owner="research") for _ in range(3)], queue(store, owner="evals")
    with cards(SMALL, SMALL) as (first, second):
        assert [job_of(first.stage(1)), job_of(second.stage(1))] == [sweep[0].id, late.id]
        listed = api(store).get("/v1/gpus").json()["data"]
        assert [(one["id"], one["job"]) for one in listed] == [("box:0", sweep[0].id), ("box:1", late.id)]
        assert api(store).get("/v1/gpu").json() == listed[0]
        assert "The cards are box:0, box:1" in detail(api(store).get("/v1/gpu?card=box:2"), 404)
        assert 'onecard_card_lost{card="box:1"} 0' in api(store).get("/metrics").text
        assert (view(store, late).card, view(store, sweep[1]).waiting_for) == (
            "box:1",
            "one of 2 running jobs to leave its card",
        )
        end(first.stage(1))
        assert (job_of(first.stage(2)), view(store, sweep[0]).card) == (sweep[1].id, None)


def test_only_one_job_gives_way_to_a_newcomer_and_it_resumes_on_the_card_that_is_free_first(store, cards):
    store.queue.set_slice(0.1)
    own = [queue(store, ONE_STAGE, owner="research") for _ in range(2)]
    with cards(SMALL, SMALL) as machines:
        wait_for(lambda: all(machine.started for machine in machines))
        new = queue(store, owner="evals")
        wait_for(lambda: any(machine.stage(1).give_way.exists() for machine in machines))
        two_more_reviews(store, own[0])
        leaving, staying = sorted(machines, key=lambda machine: not machine.stage(1).give_way.exists())
        assert not staying.stage(1).give_way.exists()
        training(leaving, 1)
        assert job_of(leaving.stage(2)) == new.id
        end(staying.stage(1))
        assert staying.stage(2) == leaving.stage(1)


@pytest.mark.parametrize("needs", [{"precision": "bf16"}, {"quantization": "none"}])
def test_a_job_goes_only_to_a_card_that_it_fits_and_leaves_the_larger_to_others(store, cards, needs):
    modest, demanding = queue(store), [queue(store, ONE_STAGE.model_copy(update=needs), on=LARGE) for _ in range(2)]
    with cards(SMALL, LARGE) as (small, large):
        assert [job_of(small.stage(1)), job_of(large.stage(1))] == [modest.id, demanding[0].id]
        assert [one.stage(1).read_order().card.name for one in (small, large)] == ["2080 Ti", "4090"]
        assert api(store).get(f"/v1/jobs/{demanding[1].id}/plan?stage=1-sft").json()["card"]["name"] == "4090"
        store.jobs.apply(modest.id, "cancel")
        large.reading = CardLost("GPU is lost.")
        assert held(store, demanding[1], "lost") == "a card that it fits. box:1 is lost. GPU is lost"
        assert len(small.started) == 1


def test_a_job_whose_card_is_lost_moves_to_another_at_no_cost(store, cards):
    job = queue(store)
    with cards(SMALL, LARGE) as (first, second):
        first.stage(1)
        first.reading = CardLost("GPU is lost.")
        first.process(1).kill()
        assert second.stage(1).read_order().card.budget_bytes == 24 * GIB
        assert (view(store, job).stages[0].crashes, "box:0 is lost" in notes(store, job)[0]) == (0, True)


def test_a_card_that_has_never_answered_is_listed_and_stops_nothing(store, cards):
    with cards(CardLost("No answer."), SMALL) as (_, working_one):
        job = queue(store)
        assert job_of(working_one.stage(1)) == job.id
        assert [one["lost"] for one in api(store).get("/v1/gpus").json()["data"]] == ["No answer.", None]
        assert api(store).get("/v1/gpu").json()["id"] == "box:1"


def test_a_reservation_is_of_one_card(store, cards):
    with cards(SMALL, SMALL) as (_, second):
        asked = {"bytes": 10 * GIB, "seconds": 600}
        assert "box:0, box:1" in detail(api(store).post("/v1/reservations", json=asked), 422)
        assert api(store).post("/v1/reservations", json=asked | {"card": "box:0"}).json()["card"] == "box:0"
        queue(store)
        assert second.stage(1).read_order().card.budget_bytes == 11 * GIB
        assert [len(one["reservations"]) for one in api(store).get("/v1/gpus").json()["data"]] == [1, 0]


def test_jobs_that_start_together_do_not_count_on_the_same_disk(store, cards):
    first, second = queue(store), queue(store)
    with cards(SMALL, SMALL, disk_floor=store.disk.free_bytes() - 20 * GIB) as machines:
        assert job_of(machines[0].stage(1)) == first.id
        two_more_reviews(store, first)
        assert (view(store, second).status, machines[1].started) == ("queued", [])


@pytest.mark.parametrize(
    ("settings", "chosen"),
    [({}, SMALL), ({"precision": "bf16"}, LARGE), ({"quantization": "none"}, LARGE)],
)
def test_auto_is_settled_for_the_least_card_that_the_job_suits(settings, chosen):
    job = parse_job({"model": "m", "stages": STAGES} | settings)
    assert card_to_settle_for(job, FACTS, [kind_of(LARGE), kind_of(SMALL)]) == kind_of(chosen)


def test_the_cards_of_a_node_divide_its_host_memory():
    shared = with_share_of_host(card(), 2)
    assert (shared.budget_bytes, shared.host_bytes, shared.host_free_bytes) == (11 * GIB, 7 * GIB, 7 * GIB)


def test_a_database_on_a_network_file_system_is_refused(tmp_path, monkeypatch):
    from onecard.worker.ray.rack import require_own_disk

    mounts = {"/": "ext4", str(tmp_path): "nfs4", str(tmp_path / "own"): "xfs"}
    table = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in mounts.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: table)
    require_own_disk(tmp_path / "own/onecard.db")
    with pytest.raises(JobError, match=r"network file system \(nfs4\)"):
        require_own_disk(tmp_path / "onecard.db")
