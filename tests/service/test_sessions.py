"""A browser's session, and the dashboard's files, which need none."""

import pytest
from fastapi.testclient import TestClient

from onecard.server.app import create_app
from onecard.server.context import Service
from tests.service.harness import detail
from tests.service.in_process import api, app_of
from tests.service.seven_b import queue


def browser(store, token=None, url="http://box:8000"):
    client = TestClient(app_of(store), base_url=url)
    token = token or store.home.admin_token.read_text()
    client.opened = client.post("/v1/session", headers={"Authorization": f"Bearer {token}"})
    client.headers["Onecard-Key"] = client.opened.json()["key"]
    return client


@pytest.mark.parametrize(
    ("url", "name", "more"), [("http://box:8000", "onecard-8000", []), ("https://box", "onecard", ["Secure"])]
)
def test_the_cookie_is_closed_to_scripts_and_other_sites(store, url, name, more):
    client = browser(store, url=url)
    cookie, *attributes = client.opened.headers["set-cookie"].split("; ")
    assert cookie.startswith(f"{name}=")
    assert attributes == ["HttpOnly", "Max-Age=2592000", "Path=/", "SameSite=strict", *more]
    assert client.get("/v1/me").json()["name"] == "admin"
    assert "with a token" in detail(client.post("/v1/session"), 403)


def test_neither_half_of_a_session_is_enough(store):
    client, other, job = browser(store), browser(store, store.users.add("research")), queue(store)
    key = client.headers.pop("Onecard-Key")
    assert client.get("/v1/me").status_code == 401
    assert client.get("/v1/me", params={"key": key}).status_code == 200
    assert client.post(f"/v1/jobs/{job.id}/cancel", params={"key": key}).status_code == 401
    assert other.get("/v1/me", headers={"Onecard-Key": key}).status_code == 401
    assert api(store, client.cookies["onecard-8000"]).get("/v1/me").status_code == 401
    client.cookies.clear()
    assert client.get("/v1/me", headers={"Onecard-Key": key}).status_code == 401


@pytest.mark.parametrize("end", ["sign-out", "rotation", "revocation", "age", "newer ones"])
def test_an_ended_session_is_refused_even_with_both_halves(store, monkeypatch, end):
    monkeypatch.setattr("onecard.store.users.MOST_SESSIONS", 2)
    bystander, token = browser(store), store.users.add("research")
    if end == "age":
        monkeypatch.setattr("onecard.store.users.SESSION_SECONDS", -1)
    client = browser(store, token)
    kept = dict(client.cookies)
    match end:
        case "sign-out":
            assert client.delete("/v1/session").status_code == 204
            assert not client.cookies
        case "rotation" | "revocation":
            api(store).request("POST" if end == "rotation" else "DELETE", "/v1/users/research/token")
        case "newer ones":
            assert [browser(store, token).get("/v1/me").status_code for _ in range(2)] == [200, 200]
    client.cookies = kept
    assert "session has ended" in detail(client.get("/v1/me"), 401)
    assert bystander.get("/v1/me").status_code == 200


def test_the_pages_need_no_token_and_every_answer_carries_the_policy(store):
    anyone = TestClient(app_of(store))
    paths = {"/": 200, "/dashboard/vendor/uplot/LICENSE": 200, "/dashboard/%2e%2e/app.py": 404, "/v1/me": 401}
    answers = {path: anyone.get(path) for path in paths}
    assert {path: answer.status_code for path, answer in answers.items()} == paths
    assert all("default-src 'none'" in answer.headers["content-security-policy"] for answer in answers.values())


def test_the_models_on_offer_leave_out_peoples_jobs(store, tmp_path):
    for file in ("small/config.json", "org/tuned/adapter_config.json", "empty/notes.txt", "home/jobs/config.json"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    client = TestClient(create_app(Service(store, [tmp_path])), headers=api(store).headers)
    assert client.get("/v1/models").json()["data"] == [{"name": "org/tuned"}, {"name": "small"}]
