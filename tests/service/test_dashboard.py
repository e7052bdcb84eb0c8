"""The dashboard in headless Chromium."""

import json
import re
from zipfile import ZipFile

import pytest
import yaml
from playwright.sync_api import expect
from starlette.requests import Request
from starlette.responses import HTMLResponse

from onecard.pipeline.checks import DatasetReport, Skipped
from onecard.pipeline.inputs import DataFile
from onecard.pipeline.memory.footprint import GIB
from onecard.pipeline.protocol import Artifact, Noted, Result, Sample, Started, Stepped
from onecard.pipeline.spec import STAGE_KINDS, Job, Ppo, parse_job
from onecard.store.card import Holder, write_reading
from tests.service.browser import PATIENCE_MS, chromium, listening, sign_in
from tests.service.histories import report, steps_of
from tests.service.in_process import app_of
from tests.service.seven_b import SPEC, card, queue

PPO = {"kind": "ppo", "data": "d", "reward": {"function": "length"}, "steps": 20}


def markup(where):
    return f"<b id=planted>{where}</b><img src=x onerror=alert(1)>"


def named(name, *stages):
    return parse_job(SPEC.model_dump() | {"name": name} | ({"stages": stages} if stages else {}))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """No script of its pages may throw, and none may do what the Content-Security-Policy forbids."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog.message))
        yield page
    assert faults == []


@pytest.fixture
def site(store, page):
    """With the admin signed in."""
    with listening(app_of(store)) as url:
        sign_in(page, url, store.home.admin_token.read_text())
        yield url


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def yaml_of(page):
    return yaml.safe_load(page.get_by_label("The job as YAML").input_value())


def test_from_a_link_and_a_token_to_a_trained_model(page, server, tmp_path):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    sign_in(page, server.credentials.url, server.client.add_user("newcomer")["token"])
    page.get_by_role("link", name="New job").click()
    rows = "ask,fix\nNo reply?,\n" + "".join(f"Question {number}?,Yes.\n" for number in range(12))
    carried = "rows => { const held = new DataTransfer(); held.items.add(new File([rows], 'a.csv')); return held; }"
    page.get_by_text("Drop files here").dispatch_event("drop", {"dataTransfer": page.evaluate_handle(carried, rows)})
    expect(page.get_by_role("alert").filter(has_text="'ask', 'fix'")).to_be_visible()
    page.get_by_label("The request").fill("ask")
    page.get_by_label("The reply").fill("fix")
    page.keyboard.press("Enter")
    expect(page.locator(".file")).to_contain_text(re.compile("12 rows, read as examples.*Line 2.*Question 0"))
    assert [stage["kind"] for stage in yaml_of(page)["stages"]] == ["sft", "evaluate", "merge"]

    button(page, "Remove Evaluate").click()
    button(page, "Remove Merge").click()
    page.get_by_label("steps", exact=True).fill("2")
    button(page, "tiny").click()
    expect(page.locator("aside")).to_contain_text(re.compile("It fits, and takes.*2 steps"))
    page.get_by_label("steps", exact=True).fill("3")
    expect(page.locator("aside")).to_contain_text("3 steps")
    button(page, "Start the job").click()

    with page.expect_download(timeout=3 * PATIENCE_MS) as download:
        page.get_by_role("link", name="Download the adapter").click(timeout=3 * PATIENCE_MS)
    expect(page.get_by_role("img", name=re.compile(r"Loss\. training: .* at step 3\."))).to_be_visible()
    download.value.save_as(tmp_path / "result.zip")
    weights, folder = "1-sft/adapter/adapter_model.safetensors", server.home / "jobs" / page.url.split("/")[-1]
    assert ZipFile(tmp_path / "result.zip").read(weights) == (folder / weights).read_bytes()
    assert [url for url in asked if not url.startswith(server.credentials.url)] == []


def test_a_neighbour_on_another_port_gets_the_cookie_and_can_do_nothing(page, site, store):
    job, cookies = queue(store), []

    async def neighbour(scope, receive, send):
        if scope["type"] == "http":
            cookies.extend(Request(scope).cookies)
            await HTMLResponse("A notebook")(scope, receive, send)

    assert page.evaluate("document.cookie") == ""
    with listening(neighbour) as url:
        page.goto(url)
        assert (page.evaluate("localStorage.length"), cookies[0]) == (0, f"onecard-{site.split(':')[-1]}")
        cancel = f"{site}/v1/jobs/{job.id}/cancel"
        page.evaluate(
            "url => fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'}).catch(String)", cancel
        )
    assert store.jobs.get(job.id).state == "queued"

    page.goto(site)
    button(page, "Sign out").click()
    page.get_by_label("Your token").fill("oc_wrong")
    assert page.context.cookies() == []
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("does not know that token")


def test_users_and_models_text_stays_text_and_fits_a_phone(page, site, store, tmp_path):
    page.set_viewport_size({"width": 360, "height": 700})
    job = store.jobs.claim(
        queue(store, named(markup("name") + "w" * 80, PPO, {"kind": "evaluate"}, {"kind": "merge"})).id
    )
    sample = Sample(prompt=markup("prompt"), reply=markup("reply"), score=1)
    step = Stepped(step=1, metrics={"seconds": 1, "loss": 1, "reply_tokens": 3}, samples=[sample])
    report(store, job, 0, Started(step=0, steps=1), step, Noted(message=markup("note")))
    store.home.stage(job.id, "1-ppo").log.write_text(markup("log") + "\n")
    store.jobs.finish_stage(job.id, 0, Result(metrics={}, artifacts=[]))
    replies = store.home.job(job.id) / "2-evaluate/report/replies.jsonl"
    replies.parent.mkdir(parents=True)
    replies.write_text(json.dumps({"prompt": "", "before": markup("before"), "after": markup("after")}) + "\n")
    files = [Artifact(path="2-evaluate/report/replies.jsonl", bytes=1, sha256="")]
    store.jobs.finish_stage(job.id, 1, Result(metrics={"win_rate": 0.75}, artifacts=files))
    store.jobs.apply(job.id, "fail", error=markup("error"))
    waiting = queue(store, named(markup("waiting"), PPO | {"reward": {"function": markup("setting")}}))
    write_reading(
        store.home, card(1).model_copy(update={"processes": (Holder(pid=1, name=markup("program"), bytes=9),)})
    )
    (tmp_path / "upload").touch()
    read = DatasetReport(
        rows_by_kind={"sft": 1}, rows=1, skipped=Skipped(count=0, reasons=[]), preview=[{"text": markup("row")}]
    )
    data = store.datasets.add(store.users.get("admin"), DataFile(path=tmp_path / "upload", name=markup("file")), read)
    copied = queue(store, named("copied", {"kind": "sft", "data": "d"}))
    with store.jobs.database.write.begin() as session:
        session.merge(copied).spec = named("copied", {"kind": "sft", "data": data.id})

    def expect_text(*places):
        for place in places:
            expect(page.locator("main")).to_contain_text(markup(place))
        expect(page.locator("#planted, main img")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    expect_text("waiting", "program")
    page.goto(f"{site}/#/jobs/{job.id}")
    expect_text("name", "error", "before", "after", "note", "log")
    page.get_by_role("button", name="PPO").click()
    expect_text("prompt", "reply")
    page.goto(f"{site}/#/jobs")
    expect_text("name", "waiting")
    page.goto(f"{site}/#/compare?job={job.id}&job={waiting.id}")
    expect_text("name", "setting")
    page.goto(f"{site}/#/new?copy={copied.id}")
    expect_text("file", "row")
    button(page, "Remove Fine-tune").click()
    page.reload()
    expect(page.locator("aside")).to_contain_text(f"No stage reads {markup('file')}")


def test_each_of_several_cards_shows_its_own_job(page, site, store):
    busy, lost = (
        card(3).model_copy(update={"id": "box:0"}),
        card().model_copy(update={"id": "box:1", "lost": "Unplugged."}),
    )
    write_reading(store.home, busy, lost)
    store.jobs.claim(queue(store, named("holder")).id, "box:0")
    queue(store, named("next in line"))
    panels = ["box:0.*holder.*8 GiB free of 11 GiB", "box:1.*Unplugged.*No job has", "Queue.*1. next in line", "share"]
    expect(page.locator("main .panel")).to_contain_text([re.compile(words) for words in panels])


def test_a_job_is_followed_and_steered_by_keyboard(page, site, store):
    job = store.jobs.claim(queue(store).id)
    report(store, job, 0, *steps_of([4, 3, 2]))
    page.get_by_role("link", name=job.id).press("Enter")
    button(page, "Pause").focus()

    def expect_chart(words):
        expect(page.get_by_role("img", name=f"Loss. training: 4 at step 1, {words}.")).to_be_visible()

    expect_chart("2 at step 3")
    counts = {"learn_peak_bytes": 6 * GIB, "upload_bytes": GIB, "upload_seconds": 0.5}
    report(store, job, 0, Stepped(step=4, metrics={"seconds": 1, "loss": 1.5} | counts))
    expect_chart("1.5 at step 4")
    expect(page.locator("main")).to_contain_text(re.compile("planned, 6 GiB measured.*1 GiB to the GPU in 0.5 s"))
    with page.expect_request(re.compile("/curves.*first_step=4")):
        report(store, job, 0, Stepped(step=5, metrics={"seconds": 1, "loss": 1} | counts))
    expect_chart("1 at step 5")
    report(store, job, 0, *steps_of([2.5], after=2))
    expect_chart("2.5 at step 3")

    page.keyboard.press("Enter")  # Through all those refreshes, Pause has kept the focus.
    expect(page.locator(".badge").first).to_have_text("stopping")
    store.jobs.apply(job.id, "release")
    button(page, "Resume").press("Enter")
    expect(page.locator("main")).to_contain_text("Place 1 in the queue")
    button(page, "Cancel").press("Enter")
    expect(page.locator(".badge").first).to_have_text("cancelled")


def test_someone_else_sees_a_jobs_progress_alone_and_is_signed_out_when_revoked(page, store):
    job = queue(store)
    with listening(app_of(store)) as url:
        sign_in(page, f"{url}/#/jobs/{job.id}", store.users.add("evals"))
        expect(page.locator("main")).to_contain_text(f"Ask admin to run onecard share {job.id}")
        expect(page.locator("main .actions > *")).to_have_count(0)
        store.users.revoke("evals")
        expect(page.get_by_label("Your token")).to_be_visible()


def test_a_copy_is_the_same_job_and_the_form_has_every_setting(page, site, store):
    job = queue(store, named("first", PPO | {"beta": 0.02, "learning_rate": 1e-7}, {"kind": "merge"}))
    page.goto(f"{site}/#/jobs/{job.id}")
    page.get_by_role("link", name="Copy with changes").click()
    assert parse_job(yaml_of(page)) == job.spec
    labels = set(page.locator(".field > :is(label, legend)").all_text_contents())
    assert {*Job.model_fields, *Ppo.model_fields} - labels == {"kind", "stages"}
    expect(page.get_by_role("button", name=re.compile(r"^\+ "))).to_have_count(len(STAGE_KINDS))

    page.get_by_label("beta", exact=True).fill("")
    page.get_by_label("args").fill("{target: 20}")
    changed = {"learning_rate": 1e-7, "reward": {"function": "length", "args": {"target": 20}}}
    assert yaml_of(page)["stages"][0] == PPO | changed
    page.get_by_label("The job as YAML").fill("model: m\nstages: [{kind: sft, data: d, epochs: -1}]")
    expect(page.get_by_label("epochs")).to_have_value("-1")
    expect(page.locator("aside")).to_contain_text("stage 1 (sft), epochs: Input should be greater than 0")
    page.get_by_label("The job as YAML").fill("stages: [")
    expect(button(page, "Start the job")).to_be_disabled()


def test_a_checkpoint_starts_a_new_job_with_the_reward_that_trained_it(page, site, store):
    job = store.jobs.claim(queue(store, named("first", {"kind": "reward", "data": "d"}, PPO | {"reward": []})).id)
    for index in range(2):
        store.jobs.finish_stage(job.id, index, Result(metrics={}, artifacts=[]))
    page.goto(f"{site}/#/jobs/{job.id}")
    page.get_by_role("link", name="Continue").click()
    taken = {"policy": {"job": job.id, "stage": 2, "checkpoint": 20}, "reward": {"job": job.id, "stage": 1}}
    assert parse_job(yaml_of(page)).stages == named("next", PPO | taken).stages


def test_a_finished_job_says_if_it_got_worse_and_a_trial_cannot_be_copied(page, site, store):
    worse = {"reward_gain_low": -2, "reward_gain_high": -1}
    for trial, words in ((False, "ready. Its replies score worse"), (True, "The trial passed")):
        job = store.jobs.claim(queue(store, named("done", PPO, {"kind": "evaluate"}), trial=trial).id)
        for index in range(2):
            store.jobs.finish_stage(job.id, index, Result(metrics=worse, artifacts=[]))
        page.goto(f"{site}/#/jobs/{job.id}")
        expect(page.locator("main")).to_contain_text(words)
        expect(page.get_by_role("link", name="Copy with changes")).to_have_count(0 if trial else 1)


def test_runs_are_compared_on_one_chart_with_the_settings_that_differ(page, site, store):
    for name, beta in (("tight", 0.2), ("loose", 0.01)):
        report(store, queue(store, named(name, PPO | {"beta": beta})), 0, *steps_of([1, beta]))
    page.get_by_role("link", name="Jobs").click()
    for name in ("tight", "loose"):
        page.get_by_label(f"Compare {name}").check()
    button(page, "Compare 2 runs").click()
    chart = page.get_by_role("img", name=re.compile("Loss. tight: .*0.2 at step 2. loose: .*0.01 at step 2."))
    expect(chart).to_be_visible()
    expect(page.locator(".by-run tbody :is(th, td)")).to_have_text(["ppo.beta", "0.2", "0.01"])

    box = chart.bounding_box()
    with page.expect_request(re.compile("/curves.*first_step=1&last_step=2")):
        page.mouse.move(box["x"] + 70, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] - 30, box["y"] + 50, steps=2)
        page.mouse.up()
    expect(button(page, "Show all steps")).to_be_visible()
