"""Metrics as CSV, as TensorBoard files and as curves, and a stage's files as one zip."""

import csv
import io
from zipfile import ZipFile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from onecard.pipeline.protocol import Artifact, Order, Result, Sample, Started, Stepped
from onecard.pipeline.spec import parse_job
from onecard.store.curves import MOST_POINTS, thin, width_for
from tests.service.harness import detail
from tests.service.histories import report, steps_of
from tests.service.in_process import api
from tests.service.seven_b import SPEC, STAGES, card, queue

THREE = parse_job(SPEC.model_dump() | {"stages": [STAGES[0], *STAGES]})
WEIGHTS = "1-sft/adapter/weights"


@pytest.fixture
def running(store, monkeypatch):
    """Its first stage has ended. Its second was resumed, and has repeated step 2 but not yet step 3."""
    monkeypatch.setattr("onecard.store.history.STEPS_AT_ONCE", 2)
    monkeypatch.setattr("onecard.server.routes.exports.PART_BYTES", 4)
    job = store.jobs.claim(queue(store, THREE).id)
    report(store, job, 0, *steps_of([3, 2, 1], steps=3))
    (store.home.job(job.id) / WEIGHTS).parent.mkdir()
    (store.home.job(job.id) / WEIGHTS).write_text("what was learnt")
    files = [Artifact(path=WEIGHTS, bytes=15, sha256="")]
    store.jobs.finish_stage(job.id, 0, Result(metrics={"loss": 1, "reload_gap": 0.25}, artifacts=files))
    again = Stepped(step=2, time=2000, metrics={"seconds": 1, "loss": -0.5, "eval_loss": 4})
    report(store, job, 1, *steps_of([9, 8, 7]), Started(step=1, steps=5000), again)
    return f"/v1/jobs/{job.id}"


def test_the_csv_has_each_step_once_and_the_result_with_the_last(store, running):
    answer = api(store).get(f"{running}/metrics.csv")
    assert answer.headers["content-type"].startswith("text/csv")
    assert list(csv.reader(io.StringIO(answer.text))) == [
        ["stage", "step", "time", "eval_loss", "loss", "reload_gap", "seconds"],
        ["1-sft", "1", "1001.0", "", "3.0", "", "1.0"],
        ["1-sft", "2", "1002.0", "", "2.0", "", "1.0"],
        ["1-sft", "3", "1003.0", "", "1.0", "0.25", "1.0"],
        ["2-sft", "1", "1001.0", "", "9.0", "", "1.0"],
        ["2-sft", "2", "2000.0", "4.0", "-0.5", "", "1.0"],
    ]


def test_tensorboard_reads_a_run_for_each_stage(store, running, tmp_path):
    for _ in range(2):  # A second export replaces the first.
        ZipFile(io.BytesIO(api(store).get(f"{running}/tensorboard.zip").content)).extractall(tmp_path / "runs")
    runs = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "runs")).Reload()

    def scalars(run, tag):
        return [(each.step, each.wall_time, each.value) for each in runs.Scalars(run, tag)]

    assert sorted(runs.Runs()) == ["1-sft", "2-sft"]
    assert scalars("1-sft", "loss") == [(1, 1001, 3), (2, 1002, 2), (3, 1003, 1)]
    assert scalars("1-sft", "reload_gap") == [(3, 1003, 0.25)]
    assert scalars("2-sft", "loss") == [(1, 1001, 9), (2, 2000, -0.5)]


def test_a_job_that_has_not_begun_exports_no_steps(store):
    path = f"/v1/jobs/{queue(store).id}"
    assert api(store).get(f"{path}/metrics.csv").text == "stage,step,time\r\n"
    assert ZipFile(io.BytesIO(api(store).get(f"{path}/tensorboard.zip").content)).namelist() == []
    assert api(store).get(f"{path}/curves?stage=1-sft&metric=loss").json()["curves"] == {}


def test_a_finished_stage_downloads_as_one_zip(store, running):
    archive = ZipFile(io.BytesIO(api(store).get(f"{running}/artifacts.zip?stage=1-sft").content))
    assert {name: archive.read(name) for name in archive.namelist()} == {WEIGHTS: b"what was learnt"}
    assert "has not finished" in detail(api(store).get(f"{running}/artifacts.zip?stage=2-sft"), 404)
    assert "Use one of" in detail(api(store).get(f"{running}/artifacts.zip?stage=../1-sft"), 422)


def test_a_long_curve_is_thinned_and_keeps_its_spike(store):
    job = queue(store)
    report(store, job, 0, *steps_of([99 if step == 333 else 1 for step in range(1, 601)]))

    def curves(**more):
        asked = {"stage": "1-sft", "metric": ["loss", "kl"]} | more
        return api(store).get(f"/v1/jobs/{job.id}/curves", params=asked).json()

    whole = curves()
    assert (whole["width"], list(whole["curves"])) == (2, ["loss"])
    assert [values[166] for values in whole["curves"]["loss"].values()] == [334, 50, 1, 99]
    assert curves(first_step=332, last_step=334)["curves"]["loss"]["mean"] == [1, 99, 1]
    assert curves(first_step=597, width=2)["curves"]["loss"]["steps"] == [598, 600]
    assert curves(metric="loss[")["status"] == 422


def test_a_stages_plan_is_for_the_card_that_it_got(store):
    job, small = queue(store), card(budget=8)
    order = Order(job=job.spec, index=0, inputs=job.inputs, card=small)

    def plan():
        return api(store).get(f"/v1/jobs/{job.id}/plan?stage=1-sft").json()

    before = plan()
    store.home.stage(job.id, "1-sft").write_order(order)
    assert before["card"]["budget_bytes"] == card().budget_bytes
    assert plan()["peak_bytes"] <= plan()["card"]["budget_bytes"] == small.budget_bytes < before["peak_bytes"]


def test_the_samples_of_one_step(store):
    job = queue(store)
    samples = {step: [Sample(prompt="", reply=f"at {step}", score=None)] for step in (1, 2, 3)}
    report(store, job, 0, *(Stepped(step=step, metrics={"seconds": 1}, samples=samples[step]) for step in samples))
    assert [one["reply"] for one in api(store).get(f"/v1/jobs/{job.id}/samples?step=2").json()["data"]] == ["at 2"]


@given(st.lists(st.none() | st.floats(-1e9, 1e9), max_size=80), st.integers(1, 9), st.integers(0, 9))
def test_thinning_keeps_the_extremes_and_parts_join(values, width, cut):
    rows = list(enumerate(values, 1))

    def points(rows):
        curve = thin(rows, ["x"], width).get("x")
        return list(zip(curve.steps, curve.low, curve.high, strict=True)) if curve else []

    assert points(rows[: cut * width]) + points(rows[cut * width :]) == points(rows)
    assert all(values[step - 1] is not None for step, _, _ in points(rows))
    for step, value in rows:
        assert value is None or any(0 <= at - step < width and low <= value <= high for at, low, high in points(rows))


@given(st.integers(0, 10**7))
def test_the_width_is_the_least_power_of_two_that_is_enough(steps):
    width = width_for(steps)
    assert width.bit_count() == 1
    assert steps <= width * MOST_POINTS
    assert width == 1 or steps > width * MOST_POINTS / 2
