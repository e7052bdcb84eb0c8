"""A real Ray cluster on loopback that asks for a token. Each node has one CPU slot in place of a card."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"
KEEPING_TO_ITSELF = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Even so, Ray would report that they are off.
    "RAY_USAGE_STATS_REPORT_URL": "",
    # With clusters that span machines off, it does not look for its address by way of a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
QUICK_TO_MISS_A_NODE = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "3",
    "RAY_health_check_timeout_ms": "30000",
}


def free_port():
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


class Cluster:
    def __init__(self, *names):
        """The first is the head."""
        # Ray's sockets are in here, and pytest's own folders have too long a path for one.
        self._folder = Path(tempfile.mkdtemp(prefix="ray"))
        # Without this file in its home, Ray asks the clouds' metadata services where it is.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.login = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        own = {"HOME": str(self._folder), "RAY_TMPDIR": str(self._folder), "CUDA_VISIBLE_DEVICES": ""}
        self._starter = psutil.Popen(
            [sys.executable, "-P", __file__, *names],
            env=os.environ | KEEPING_TO_ITSELF | QUICK_TO_MISS_A_NODE | self.login | own,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

    def __enter__(self):
        while not (self._folder / "started.json").exists():
            if self._starter.poll() is not None:
                self.__exit__()
                raise RuntimeError("Ray did not start.")
            time.sleep(0.2)
        self.address, self._pids = json.loads((self._folder / "started.json").read_text())
        return self

    def __exit__(self, *_):
        _cut_power([self._starter.pid])
        self._starter.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)

    def processes(self, node):
        return _with_descendants(self._pids[node])

    def kill(self, node):
        _cut_power(self._pids[node])


def _with_descendants(pids):
    found = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            found += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return found


def _cut_power(pids):
    """All are held still first, so that none can report another's death."""
    for action in (psutil.Process.suspend, psutil.Process.suspend, psutil.Process.kill):
        for process in _with_descendants(pids):
            with suppress(psutil.NoSuchProcess):
                action(process)


def _run(names):
    """Until stdin closes. Ray's processes get this one's environment."""
    from ray.cluster_utils import Cluster

    cluster, pids = Cluster(), {}
    for name in names:
        head = {} if pids else {"include_dashboard": True, "dashboard_host": LOOPBACK, "dashboard_port": free_port()}
        node = cluster.add_node(
            node_name=name,
            node_ip_address=LOOPBACK,
            resources={"onecard_cpu": 1},
            num_cpus=0,
            num_gpus=0,
            object_store_memory=80 * 2**20,
            include_log_monitor=False,
            no_monitor=True,
            dashboard_agent_listen_port=free_port(),
            **head,
        )
        pids[name] = [one.process.pid for kind in node.all_processes.values() for one in kind]
    draft = Path.home() / "draft"
    draft.write_text(json.dumps([f"http://{cluster.webui_url}", pids]))
    draft.rename(Path.home() / "started.json")
    sys.stdin.read()


if __name__ == "__main__":
    _run(sys.argv[1:])
