"""One suite for both launchers, and then what only a cluster can suffer. They all share one cluster.

Until the last test, which kills a node, a stage is a few lines that the test has put in its folder.
"""

import json
import signal
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from onecard.pipeline.errors import JobError
from onecard.pipeline.inputs import Inputs
from onecard.pipeline.protocol import EXIT_GAVE_WAY, EXIT_STOPPED, Failed, Order, Result
from onecard.store.card import Limits, read_readings
from onecard.store.home import Home
from onecard.store.store import Store
from onecard.worker.admission import Start
from onecard.worker.card_watch import RackWatch
from onecard.worker.launcher import CardLost, Stopped
from onecard.worker.local import LocalLauncher, LocalRack, fence
from onecard.worker.ray.exchange import GaugeOrder
from tests.service.harness import Server, is_gone, wait_for
from tests.service.machine import held, view, working
from tests.service.ray_cluster import Cluster
from tests.service.seven_b import SPEC, card, queue
from tests.service.test_lifecycle import STAGE, WEIGHTS, steps_in, unbroken_weights

PROGRAM = sys.executable, "-Suc", "exec(open('stage.py').read())"
PRELUDE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
here = Path(sys.argv[1])
def until(name):
    while not os.path.exists(name): time.sleep(0.02)
"""
LIMITS = Limits(memory=2**32)
PATIENCE = 300
RESULT = Result(metrics={"loss": 1}, artifacts=[])


@pytest.fixture(scope="module")
def cluster():
    with Cluster("head", "other") as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.login.items():
            patch.setenv(name, value)
        yield cluster


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return Store.prepare(Home(tmp_path_factory.mktemp("shared") / "home")).home


@pytest.fixture(scope="module")
def ray(cluster, home):
    from onecard.worker.ray.rack import RayRack

    with RayRack(cluster.address, home, LIMITS, PROGRAM) as rack:
        yield rack


@pytest.fixture(params=["local", "ray"])
def rack(request, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_TOKEN", "the server's secret")
    return (
        LocalRack(LocalLauncher(LIMITS, program=PROGRAM))
        if request.param == "local"
        else request.getfixturevalue("ray")
    )


@pytest.fixture
def folder(home, tmp_path):
    yield (folder := home.stage(tmp_path.name, "1-sft"))
    fence(folder)


def launcher_of(rack):
    return max(rack.launchers().items())[1]


def probed(launcher):
    with suppress(CardLost):
        return launcher.probe()


def start(rack, folder, program, models=None):
    wait_for(lambda: probed(launcher_of(rack)), PATIENCE)
    folder.write_order(Order(job=SPEC, index=0, inputs=Inputs(datasets={}, models=models or {}), card=card()))
    (folder.path / "stage.py").write_text(PRELUDE + program)
    return launcher_of(rack).start(folder)


def line(folder, number=1):
    """Of its log, while it runs."""
    return wait_for(lambda: folder.log.exists() and folder.log.read_text().split("\n")[number - 1 : -1], PATIENCE)[0]


def outcome_of(run):
    return wait_for(run.poll, PATIENCE)


def is_plain(folder):
    return not folder.path.is_symlink() and list(folder.path.parent.iterdir()) == [folder.path]


def test_a_stage_has_its_cards_budget_and_no_secret_is_followed_live_and_leaves_its_result(rack, folder, cluster):
    run = start(
        rack,
        folder,
        f"print(json.dumps([os.getpid(), dict(os.environ)])); until('go on')\n"
        f"(here / 'result.json').write_text({RESULT.model_dump_json()!r})",
    )
    pid, environment = json.loads(line(folder))
    assert (launcher_of(rack).probe().budget_bytes, environment["CUDA_VISIBLE_DEVICES"]) == (2**32, "")
    assert not {"the server's secret", cluster.login["RAY_AUTH_TOKEN"]} & set(environment.values())
    wait_for(lambda: run.holder().pid == pid)
    assert run.poll() is None
    (folder.path / "go on").touch()
    assert (outcome_of(run), folder.read_result(), is_plain(folder)) == (RESULT, RESULT, True)


def test_a_crash_has_its_cause_and_the_next_attempt_gives_way(rack, folder):
    failure = outcome_of(start(rack, folder, "(here / 'saved').touch(); print('last words'); sys.exit(3)"))
    assert (failure.crashed, failure.message.endswith("status 3 and left no result.\nIts log ends:\nlast words")) == (
        True,
        True,
    )
    run = start(rack, folder, f"until('saved'); until('give-way'); sys.exit({EXIT_GAVE_WAY})")
    folder.give_way.touch()
    assert outcome_of(run) == Stopped()


def test_a_stage_that_is_stopped_saves_its_work_first(rack, folder):
    saving = f"lambda *_: (time.sleep(0.3), (here / 'saved').touch(), sys.exit({EXIT_STOPPED}))"
    run = start(rack, folder, f"signal.signal(signal.SIGTERM, {saving}); print('ready'); until('never')")
    line(folder)
    run.stop()
    run.stop()
    assert (outcome_of(run), (folder.path / "saved").exists(), is_plain(folder)) == (Stopped(), True, True)


def test_a_stage_that_is_killed_takes_all_that_it_started(rack, folder):
    run = start(rack, folder, "print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid); until('never')")
    grandchild = psutil.Process(int(line(folder)))
    run.kill()
    assert (outcome_of(run), is_plain(folder)) == (Stopped(), True)
    assert wait_for(lambda: is_gone(grandchild))


OVERWRITING = """
log, inside = open(here / 'events.jsonl', 'a', buffering=1), os.open(here, os.O_RDONLY)
(here / 'checkpoints').mkdir(); (here / 'checkpoints/00000004-abc.pt').write_text('four'); log.write('early\\n')
def overwrite(*_):
    for harm in (
        lambda: log.write('late\\n'),
        lambda: (here / 'checkpoints/00000004-abc.pt').unlink(),
        lambda: (here / 'result.json').write_text('late'),
        lambda: Path('result.json').write_text('late'),
        lambda: os.unlink('order.json', dir_fd=inside),
    ):
        try: harm()
        except OSError: pass
    os._exit(0)
signal.signal(signal.SIGUSR1, overwrite); print(os.getpid()); until('never')
"""


@contextmanager
def held_still(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def assert_it_can_do_no_harm(stage, folder):
    with suppress(psutil.NoSuchProcess):
        stage.send_signal(signal.SIGUSR1)
    wait_for(lambda: is_gone(stage))
    assert [file.read_text() for file in (folder.events, *folder.checkpoint_files())] == ["early\n", "four"]
    assert (folder.read_result(), folder.read_order().index, is_plain(folder)) == (None, 0, True)


def test_a_stage_that_an_earlier_worker_left_is_fenced(rack, folder):
    start(rack, folder, OVERWRITING)
    stage = psutil.Process(int(line(folder)))
    wait_for(lambda: rack.fence(folder))
    assert_it_can_do_no_harm(stage, folder)


def test_a_stage_that_is_given_up_for_its_silence_and_lives_on_is_fenced(ray, folder, monkeypatch):
    run = start(ray, folder, OVERWRITING)
    stage = psutil.Process(int(line(folder)))
    wait_for(lambda: run.holder().pid)
    ray_job = stage.parents()[: [one.name() for one in stage.parents()].index("raylet")]
    with held_still(*ray_job):
        monkeypatch.setattr("onecard.worker.ray.run.GIVE_UP_SECONDS", 0.5)
        failure = outcome_of(run)
        assert (failure.crashed, "given up on other" in failure.message, is_gone(stage)) == (True, True, False)
        assert_it_can_do_no_harm(stage, folder)


def test_a_model_that_a_node_cannot_see_is_named(ray, folder, tmp_path, cluster):
    (model := tmp_path / "model").mkdir()
    with held_still(*(one for one in cluster.processes("other") if one.name() == "raylet")):
        run = start(ray, folder, "", models={"m": str(model)})
        model.rmdir()
    failure = outcome_of(run)
    assert (isinstance(failure, Failed), failure.crashed, f"cannot see {model}" in failure.message) == (
        True,
        False,
        True,
    )


def test_while_ray_does_not_answer_a_stage_goes_on_and_jobs_wait_and_say_why(
    ray, cluster, home, quick_worker, monkeypatch
):
    store = Store(home)
    first = queue(store, SPEC.model_copy(update={"stages": SPEC.stages[:1]}))
    folder = home.stage(first.id, "1-sft")
    folder.path.mkdir(parents=True)
    program = f"print('ready'); until('go on'); (here / 'result.json').write_text({RESULT.model_dump_json()!r})"
    (folder.path / "stage.py").write_text(PRELUDE + program)
    monkeypatch.setattr("onecard.worker.room.admit", lambda job, index, facts, reading, *_: Start(reading))
    with working(store, ray):
        line(folder)
        monkeypatch.setattr("onecard.worker.ray.dashboard.ANSWER_SECONDS", 1)
        with held_still(next(one for one in cluster.processes("head") if "dashboard.py" in " ".join(one.cmdline()))):
            wait_for(lambda: all(card.lost for card in read_readings(home)))
            second = queue(store)
            assert f"Ray cannot be reached at {cluster.address}" in held(store, second, "lost")
            (folder.path / "go on").touch()
            wait_for(lambda: view(store, first).status == "succeeded")
            store.queue.drain("admin")
        monkeypatch.setattr("onecard.worker.ray.dashboard.ANSWER_SECONDS", 60)
        wait_for(lambda: not store.jobs.get(second.id).shortage)


def test_a_server_is_refused_without_the_token_or_with_a_wrong_address(cluster, tmp_path):
    server = Server(tmp_path, f"--ray={cluster.address}")
    refused = server.cli("serve", "--port=0", *server.options, RAY_AUTH_TOKEN="0" * 64)
    assert (refused.returncode, "does not let this server in" in refused.stderr) == (1, True), refused.stderr

    from onecard.worker.ray.dashboard import Dashboard

    for address in ("127.0.0.1:6379", "ray://127.0.0.1:10001", "http://me:secret@127.0.0.1:8265"):
        with pytest.raises(JobError, match="address of Ray's dashboard"):
            Dashboard(address)


def test_nodes_that_do_not_share_the_folders_are_found_at_the_start(cluster, store, monkeypatch):
    from onecard.worker.ray.rack import RayRack

    rack = RayRack(cluster.address, store.home, LIMITS)
    # The nodes look for the server's new file, and it is not there for them.
    monkeypatch.setattr(
        "onecard.worker.ray.rack.GaugeOrder",
        lambda witness, **rest: GaugeOrder(witness=witness.with_name("unseen"), **rest),
    )
    with rack, pytest.raises(CardLost, match=f"cannot see {store.home.datasets} as the server does"):
        RackWatch(store.home, rack)


def stage_on(cluster, node):
    for process in cluster.processes(node):
        with suppress(psutil.NoSuchProcess):
            if STAGE in process.cmdline():
                return process
    return None


def test_two_jobs_run_at_once_and_one_whose_node_dies_ends_as_an_unbroken_one(cluster, project, tmp_path):
    with Server(tmp_path, f"--ray={cluster.address}", "--memory=4GiB", f"--models={project / 'models'}") as server:
        client, data = server.client, server.client.upload(project / "sft.jsonl")["id"]
        sft = {"kind": "sft", "data": data, "steps": 100, "batch_size": 2, "checkpoint_every": 7}
        client.drain()
        ids = [client.submit({"model": "tiny", "stages": [sft | {"seed": seed}]})["id"] for seed in (1, 2)]
        client.undrain()
        wait_for(lambda: all(client.job(job)["card"] for job in ids), PATIENCE)
        jobs = {card["id"].partition(":")[0]: card["job"] for card in server.http.get("/v1/gpus").json()["data"]}
        folders, frozen = {node: Home(server.home).stage(job, "1-sft") for node, job in jobs.items()}, {}

        def freeze_each_in_its_training():
            for node in jobs.keys() - frozen.keys():
                if steps_in(folders[node], "checkpoint"):
                    frozen[node] = stage_on(cluster, node)
                    frozen[node].suspend()
            return frozen.keys() == {"head", "other"}

        wait_for(freeze_each_in_its_training, PATIENCE)
        wait_for(lambda: all(client.job(job)["stages"][0]["step"] for job in ids))
        assert [client.job(job)["status"] for job in ids] == ["running", "running"]

        cluster.kill("other")
        wait_for(lambda: client.job(jobs["other"])["status"] == "queued", PATIENCE)
        frozen["head"].resume()
        wait_for(lambda: all(client.job(job)["finished_at"] for job in ids), PATIENCE)
        survivor = client.job(jobs["other"])
        assert (survivor["status"], survivor["stages"][0]["crashes"]) == ("succeeded", 0), survivor["error"]
        assert "not in Ray's cluster" in server.http.get("/v1/gpu", params={"card": "other:0"}).json()["lost"]
        weights = server.http.get(f"/v1/jobs/{survivor['id']}/artifacts/{WEIGHTS}").content
        steps = [event["step"] for event in client.events(survivor["id"], "step")]

    first, resumed_after = steps_in(folders["other"], "started")
    assert (first, 0 < resumed_after < 100, steps) == (0, True, list(range(1, 101)))
    assert weights == unbroken_weights(folders["other"].read_order(), tmp_path / "unbroken")
    assert not Home(server.home).nodes.exists()
