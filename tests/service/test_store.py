import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given, settings
from hypothesis import strategies as st

from onecard.pipeline.memory.forecast import forecast
from onecard.pipeline.protocol import Result, Sample, Started, Stepped
from onecard.server.job_view import Viewer
from onecard.store.errors import Conflict
from onecard.store.logs import read_log
from onecard.store.states import ENDED, TRANSITIONS, status_of
from onecard.store.store import Store
from onecard.store.tables import Base, UserRow
from tests.service.seven_b import FACTS, SPEC, card, queue


def first_stage(store, job):
    folder = store.home.stage(job.id, "1-sft")
    folder.path.mkdir(parents=True)
    return folder


def step(number, loss=1.0, seconds=2.0):
    sample = Sample(prompt="p", reply="r", score=loss)
    return Stepped(step=number, metrics={"loss": loss, "seconds": seconds}, samples=[sample])


def test_migrations_make_the_tables_that_the_code_declares(store):
    with store.jobs.database.read() as session:
        assert compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []


def test_opening_a_home_again_keeps_its_jobs_and_its_token(store):
    job, token = queue(store), store.home.admin_token.read_text()
    again = Store.prepare(store.home)
    assert (again.jobs.get(job.id).spec, again.jobs.get(job.id).facts) == (SPEC, FACTS)
    assert again.users.with_token(token).admin


def test_a_lost_admin_token_is_replaced(store):
    lost = store.home.admin_token.read_text()
    store.home.admin_token.unlink()
    again = Store.prepare(store.home)
    assert again.users.with_token(lost) is None
    assert again.users.with_token(store.home.admin_token.read_text()).admin


def test_secrets_are_private_and_tokens_are_not_stored(store):
    token = store.users.add("ada")
    with closing(sqlite3.connect(store.home.database)) as connection:
        assert token not in "".join(connection.iterdump())
    paths = store.home.path, store.home.admin_token, store.home.database
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600, 0o600]


def test_racing_claimers_never_share_a_job(store):
    queued = [queue(store).id for _ in range(24)]

    def claim_all(_):
        return list(filter(Store(store.home).jobs.claim, queued))

    with ThreadPoolExecutor(4) as pool:
        claimed = [job_id for batch in pool.map(claim_all, range(4)) for job_id in batch]
    assert sorted(claimed) == sorted(queued)


def test_an_idempotency_key_names_one_job_of_one_user(store):
    store.users.add("ada")
    with ThreadPoolExecutor(4) as pool:
        (job_id,) = {job.id for job in pool.map(lambda _: queue(store, key="k"), range(4))}
    assert queue(store, key="k", owner="ada").id != job_id
    with pytest.raises(Conflict, match=job_id):
        queue(store, SPEC.model_copy(update={"name": "other"}), key="k")


def test_any_actions_leave_the_history_agreeing_with_the_job(store):
    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.sampled_from(list(TRANSITIONS)), max_size=12))
    def check(actions):
        job = queue(store)
        for action in actions:
            try:
                store.jobs.apply(job.id, action)
            except Conflict:
                assert store.jobs.get(job.id).state == job.state
            assert job.state != "succeeded" or store.jobs.get(job.id).state == "succeeded"
            job = store.jobs.get(job.id)
        told = store.history.page(job.id, ["status"], after=0, limit=100)
        assert told[-1].data["status"] == status_of(job.state)
        assert (job.finished_at is not None) == (job.state in ENDED)

    check()


def test_a_resumed_stage_replaces_the_steps_after_its_checkpoint(store):
    job = queue(store)
    folder = first_stage(store, job)
    for events in ([step(1), step(2), step(3)], [], [Started(step=1, steps=10), step(2, loss=0.5)], []):
        for event in events:
            folder.append_event(event)
        Store(store.home).history.ingest(job.id, 0)

    def rows(kind):
        return store.history.page(job.id, [kind], after=0, limit=100)

    assert [(row.step, row.data["metrics"]["loss"]) for row in rows("step")] == [(1, 1.0), (2, 0.5)]
    assert [(row.step, row.data["score"]) for row in rows("sample")] == [(1, 1.0), (2, 0.5)]
    assert len(rows("started")) == 1


def test_events_are_not_missed_after_a_power_cut_has_shortened_their_file(store):
    job = queue(store)
    folder = first_stage(store, job)
    for number in (1, 2, 3):
        folder.append_event(step(number))
    store.history.ingest(job.id, 0)
    folder.events.write_bytes(folder.events.read_bytes()[:20])
    store.history.ingest(job.id, 0)
    folder.append_event(step(1, loss=0.5))
    store.history.ingest(job.id, 0)
    assert [row.data["metrics"]["loss"] for row in store.history.page(job.id, ["step"], after=0, limit=9)] == [0.5]


def run_steps(store, *seconds, on=None):
    """A job whose first stage was planned at 2 s a step."""
    job = queue(store)
    store.paces.assign(job.id, 0, on or card().name)
    folder = first_stage(store, job)
    folder.append_event(Started(step=0, steps=10, planned_step_seconds=2))
    for number, taken in enumerate(seconds, 1):
        folder.append_event(step(number, seconds=taken))
    store.history.ingest(job.id, 0)
    return job


def test_a_cards_pace_is_the_median_of_its_stages_without_their_first_steps(store):
    run_steps(store, 90)
    assert store.paces.of(card().name) == {}
    for seconds in ((90, 4, 8), (90, 2), (90, 200)):
        run_steps(store, *seconds)
    run_steps(store, 90, 1, on="another")
    assert (store.paces.of(card().name), store.paces.of("another")) == ({"sft": 3}, {"sft": 0.5})


def test_a_waiting_job_has_a_place_and_an_eta_that_past_runs_have_corrected(store):
    first = run_steps(store, 90, 6)
    store.jobs.claim(first.id)
    second = queue(store)
    viewer = Viewer(store, UserRow(name="admin", admin=True))
    running, waiting = (viewer.view(store.jobs.get(job.id)) for job in (first, second))
    assert (running.queue_position, running.stages[0].eta_seconds) == (None, 8 * 6)
    assert (waiting.queue_position, waiting.stages[0].steps) == (1, 10)
    assert first.id in waiting.waiting_for
    assert waiting.eta_seconds == pytest.approx(forecast(SPEC, FACTS, card(), {"sft": 3}).seconds)
    assert waiting.eta_seconds > forecast(SPEC, FACTS, card()).seconds


def test_the_last_result_ends_the_job(store):
    job = queue(store)
    store.jobs.claim(job.id)
    result = Result(metrics={}, artifacts=[])
    assert [store.jobs.finish_stage(job.id, index, result).state for index in (0, 1)] == ["running", "succeeded"]


def test_half_a_log_line_waits_until_the_stage_has_stopped(store):
    job = queue(store)
    first_stage(store, job).log.write_bytes(b"one \xff\ntw")
    (line,) = read_log(store.home, store.jobs.claim(job.id), after="0-0")
    assert line.text == "one \ufffd"
    assert [rest.text for rest in read_log(store.home, store.jobs.apply(job.id, "fail"), after=line.id)] == ["tw"]


def test_an_ended_jobs_files_are_measured_once_and_again_before_a_refusal_or_after_a_resume(store):
    job = store.jobs.apply(queue(store).id, "cancel")
    store.home.job(job.id).mkdir()
    (file := store.home.job(job.id) / "weights").write_bytes(bytes(100))
    store.quotas.set("admin", {"max_disk_bytes": 150})
    store.quotas.require_room("admin", more_bytes=50)
    assert store.jobs.get(job.id).disk_bytes == 100
    with pytest.raises(Conflict, match="of disk"):
        store.quotas.require_room("admin", more_bytes=51)
    file.unlink()
    store.quotas.require_room("admin", more_bytes=150)

    store.jobs.apply(job.id, "resume")
    file.write_bytes(bytes(150))
    store.jobs.apply(job.id, "cancel")
    with pytest.raises(Conflict, match="of disk"):
        store.quotas.require_room("admin", more_bytes=1)
