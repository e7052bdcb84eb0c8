"""Who can do what: every route, tokens, and sharing."""

import json
import socket
from itertools import count

import pytest

from onecard.client.api import Client
from onecard.client.credentials import Credentials, local_credentials
from onecard.client.errors import Refused
from onecard.client.launch.reset_admin import reset_admin_here
from onecard.pipeline.errors import JobError
from onecard.store.errors import Conflict
from onecard.store.home import Home
from onecard.store.store import Store
from tests.service.harness import detail, sft_job
from tests.service.in_process import api, paused_job
from tests.service.seven_b import queue

ACCESS = {
    "anyone": ["GET /healthz"],
    "members": [
        "GET /metrics",
        "GET /v1/me",
        "POST /v1/session",
        "DELETE /v1/session",
        "GET /v1/models",
        "GET /v1/gpu",
        "GET /v1/gpus",
        "GET /v1/rewards",
        "GET /v1/usage",
        "GET /v1/datasets",
        "POST /v1/datasets",
        "POST /v1/datasets/hub",
        "POST /v1/plans",
        "GET /v1/jobs",
        "POST /v1/jobs",
        "GET /v1/jobs/{job_id}",
        "GET /v1/queue",
        "POST /v1/queue/order",
        "POST /v1/queue/cancel",
        "POST /v1/reservations",
    ],
    "readers": [
        "GET /v1/jobs/{job_id}/events",
        "GET /v1/jobs/{job_id}/metrics",
        "GET /v1/jobs/{job_id}/metrics.csv",
        "GET /v1/jobs/{job_id}/tensorboard.zip",
        "GET /v1/jobs/{job_id}/curves",
        "GET /v1/jobs/{job_id}/plan",
        "GET /v1/jobs/{job_id}/artifacts.zip",
        "GET /v1/jobs/{job_id}/samples",
        "GET /v1/jobs/{job_id}/logs",
        "GET /v1/jobs/{job_id}/checkpoints",
        "GET /v1/jobs/{job_id}/artifacts",
        "GET /v1/jobs/{job_id}/artifacts/{path}",
    ],
    "owner": [
        "POST /v1/jobs/{job_id}/pause",
        "POST /v1/jobs/{job_id}/resume",
        "POST /v1/jobs/{job_id}/cancel",
        "POST /v1/jobs/{job_id}/finish",
        "DELETE /v1/jobs/{job_id}",
        "DELETE /v1/jobs/{job_id}/merged",
        "GET /v1/jobs/{job_id}/readers",
        "PUT /v1/jobs/{job_id}/readers",
        "PUT /v1/jobs/{job_id}/priority",
        "DELETE /v1/reservations/{reservation_id}",
        "POST /v1/users/{name}/token",
    ],
    "owner, unseen by others": ["GET /v1/datasets/{dataset_id}", "DELETE /v1/datasets/{dataset_id}"],
    "admins": [
        "GET /v1/users",
        "POST /v1/users",
        "PATCH /v1/users/{name}",
        "DELETE /v1/users/{name}/token",
        "GET /v1/webhook",
        "PUT /v1/webhook",
        "DELETE /v1/webhook",
        "POST /v1/webhook/test",
        "PUT /v1/queue/drain",
        "DELETE /v1/queue/drain",
    ],
}
"""A new route goes in one of these lists. Admins can use all."""
NUMBERS = count()


@pytest.fixture
def admin(server):
    with Client(server.credentials) as client:
        yield client


@pytest.fixture
def person(admin):
    return admin.add_user(f"person-{next(NUMBERS)}")


@pytest.fixture
def shared(admin, finished, person):
    admin.set_readers(finished["id"], [person["name"]])
    yield finished
    admin.set_readers(finished["id"], [])


@pytest.fixture
def walk(server, finished, sft_data):
    """The answers of all routes to one token, by who may use them. All that they name is the admin's."""
    names = {"job_id": finished["id"], "dataset_id": sft_data, "name": "admin", "path": "4-merge/model/config.json"}
    names["reservation_id"] = server.client.reserve(1, 600)["id"]

    def ask(http, route):
        method, path = route.split()
        body = {} if method in ("POST", "PUT", "PATCH") else None
        return http.request(method, path.format(**names), params={"stage": "1-sft", "metric": "loss"}, json=body)

    def walk(token):
        with server.http_with(token) as http:
            return {level: {route: ask(http, route) for route in routes} for level, routes in ACCESS.items()}

    yield walk
    server.client.release(names["reservation_id"])


def unexpected(answers, expected):
    """Where a request gets in, its empty body may still get 422."""
    return {
        route: answer.status_code
        for level, routes in answers.items()
        for route, answer in routes.items()
        if answer.status_code not in ([expected[level]] if level in expected else [200, 201, 204, 422])
    }


def test_every_route_has_its_access_decided(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
    assert sorted(routes) == sorted(route for routes in ACCESS.values() for route in routes)


@pytest.mark.parametrize("token", [None, "wrong"])
def test_every_route_but_the_health_check_needs_a_token(server, walk, token):
    assert unexpected(walk(token), dict.fromkeys(ACCESS.keys() - {"anyone"}, 401)) == {}
    assert "onecard users" in detail(server.http_with(token).get("/openapi.json"), 401)


REFUSED = {"owner": 403, "owner, unseen by others": 404, "admins": 403}


def test_another_member_sees_the_queue_and_nothing_inside_it(server, walk, person, finished, sft_data):
    answers = walk(person["token"])
    assert unexpected(answers, REFUSED | {"readers": 403}) == {}
    seen = "".join(answer.text for answer in answers["members"].values())
    assert finished["id"] in seen
    assert [
        word for word in (sft_data, "sft.jsonl", "Question", str(server.home), '"max_length"') if word in seen
    ] == []
    for route in ("jobs", "plans"):
        answer = server.http_with(person["token"]).post(f"/v1/{route}", json=sft_job(sft_data))
        assert "no dataset" in detail(answer, 422)


def test_a_reader_reads_all_of_a_job_but_its_datasets_and_changes_nothing(server, walk, person, member, shared):
    answers = walk(person["token"])
    assert unexpected(answers, REFUSED | {"readers": 200}) == {}
    seen = answers["members"]["GET /v1/jobs/{job_id}"].json()
    assert (seen["spec"], seen["folder"]) == (shared["spec"], None)
    assert answers["members"]["GET /v1/usage"].json()["data"] == []
    assert unexpected(walk(member), REFUSED | {"readers": 403}) == {}


def test_nor_can_a_reader_change_a_job_by_naming_it_in_a_body(store):
    ada, job = api(store, store.users.add("ada")), queue(store)
    store.readers.set(job.id, ["*"])
    for route in ("order", "cancel"):
        assert "belongs to admin" in detail(ada.post(f"/v1/queue/{route}", json={"jobs": [job.id]}), 403)
    assert ada.post("/v1/queue/cancel", json={"all": True}).json() == {"cancelled": []}


def test_building_on_a_job_lasts_as_long_as_its_sharing(server, admin, person, shared):
    job = {"model": "tiny", "stages": [{"kind": "merge", "policy": {"job": shared["id"]}}]}
    client = Client(Credentials(server.credentials.url, person["token"]))
    assert client.plan(job)["fits"]
    admin.set_readers(shared["id"], [])
    for use in (client.plan, client.submit):
        with pytest.raises(Refused, match="belongs to admin"):
            use(job)


def test_the_command_shares_with_people_or_everyone_and_stops(server, person, member, shared):
    def share(*arguments):
        return server.cli("share", shared["id"], *arguments)

    logs = server.http_with(member), f"/v1/jobs/{shared['id']}/logs"
    assert "no user 'nobody'" in share("nobody").stderr
    assert json.loads(share("--everyone", "--json").stdout) == {"readers": ["*", person["name"]]}
    assert logs[0].get(logs[1]).status_code == 200
    assert share("--everyone", "--stop").stdout.endswith(f"shared with {person['name']}.\n")
    assert logs[0].get(logs[1]).status_code == 403
    assert share("--stop").stdout.endswith("shared with nobody.\n")


@pytest.mark.parametrize("end", ["revoke", "rotate", "unshare"])
def test_an_open_event_stream_closes_when_its_reader_is_shut_out(server, admin, person, end):
    job = paused_job(Store(Home(server.home)))
    admin.set_readers(job.id, [person["name"]])
    stream = {"url": f"/v1/jobs/{job.id}/events", "headers": {"Accept": "text/event-stream"}}
    with server.http_with(person["token"]).stream("GET", **stream) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("id: ")
        admin.set_readers(job.id, []) if end == "unshare" else getattr(admin, end)(person["name"])
        admin.steer(job.id, "cancel")
        assert "cancelled" not in "".join(lines)
    admin.delete_job(job.id)


def test_a_request_that_was_begun_before_its_revocation_does_nothing(server, admin):
    token, body, url = admin.add_user("leaver", admin=True)["token"], b'{"name": "back-door"}', server.http.base_url
    with socket.create_connection((url.host, url.port), timeout=60) as connection:
        headers = f"Host: here\r\nAuthorization: Bearer {token}\r\nExpect: 100-continue\r\nContent-Length: {len(body)}"
        connection.sendall(f"POST /v1/users HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert connection.recv(999).startswith(b"HTTP/1.1 100")
        admin.revoke("leaver")
        connection.sendall(body)
        assert connection.recv(999).startswith(b"HTTP/1.1 401")
    assert "back-door" not in [user["name"] for user in admin.users()]


def test_a_member_rotates_their_own_token_and_stays_signed_in(server, person, tmp_path):
    laptop = {"ONECARD_HOME": str(tmp_path / "none"), "XDG_CONFIG_HOME": str(tmp_path)}
    server.cli("login", server.credentials.url, f"--token={person['token']}", **laptop)
    token = server.cli("rotate", **laptop).stdout.split()[-1]
    assert "replaced or revoked" in detail(server.http_with(person["token"]).get("/v1/me"), 401)
    assert server.http_with(token).get("/v1/me").json()["name"] == person["name"]
    assert (
        server.cli("limit", **laptop).stdout == f"{person['name']} may have 200 unfinished jobs and 250 GiB of disk.\n"
    )


def test_revoking_cancels_their_jobs_keeps_their_files_and_can_be_undone(store):
    admin, ada = api(store), api(store, store.users.add("ada"))
    before, (hers, others) = store.users.get("ada"), (queue(store, owner=owner) for owner in ("ada", "admin"))
    assert ada.post("/v1/reservations", json={"bytes": 1, "seconds": 600}).status_code == 201
    assert admin.delete("/v1/users/ada/token").json()["cancelled"] == [hers.id]
    assert store.reservations.active() == []
    assert [store.jobs.get(job.id).state for job in (hers, others)] == ["cancelled", "queued"]
    assert ada.get("/v1/jobs").status_code == 401
    # What she had under way when it happened.
    with pytest.raises(Conflict, match="revoked"):
        queue(store, owner="ada")
    with pytest.raises(Conflict, match="revoked"):
        store.users.rotate("ada", by=before)
    again = admin.post("/v1/users/ada/token").json()
    assert again["revoked_at"] is None
    assert api(store, again["token"]).post(f"/v1/jobs/{hers.id}/resume").json()["status"] == "queued"


def test_the_first_admin_cannot_be_revoked_and_its_file_follows_its_token(store):
    admin = api(store)
    assert "keeps an admin" in detail(admin.delete("/v1/users/admin/token"), 409)
    token = admin.post("/v1/users/admin/token").json()["token"]
    assert admin.get("/v1/me").status_code == 401
    assert store.home.admin_token.read_text() == token
    assert Store.prepare(store.home).users.with_token(token).name == "admin"


def test_a_lost_admin_token_is_replaced_with_no_server(store, tmp_path):
    lost = store.home.admin_token.read_text()
    store.home.admin_token.unlink()
    token = reset_admin_here(store.home.path).read_text()
    assert (store.users.with_token(lost), store.users.with_token(token).name) == (None, "admin")
    with pytest.raises(JobError, match="not a server's home"):
        reset_admin_here(tmp_path)


def test_a_lost_admin_token_is_replaced_while_the_server_runs(server):
    try:
        assert server.cli("reset-admin").returncode == 0
        assert server.http.get("/v1/me").status_code == 401
        assert Client(local_credentials(server.home)).me()["name"] == "admin"
    finally:
        (server.home / "admin.token").write_text(server.credentials.token)
        Store(Home(server.home)).users.ensure_admin()
