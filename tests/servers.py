"""A real server in processes of its own, kept off the network and away from other servers."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import yaml
from huggingface_hub import constants

from tests.client import Client, eventually
from tokenlift.cli.config_file import default_text
from tokenlift.cli.ports import free_port, private_serve

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


class Server(Client):
    def __init__(self, port, home, process):
        super().__init__(port)
        self.home, self.process = home, process

    @property
    def log(self):
        return (self.home / "log").read_text(errors="replace")

    def logged_requests(self):
        """The request log's finished lines. A reader can see part of one that is being written."""
        files = (self.home / "state").rglob("requests-*.jsonl")
        return [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]

    def wait_for_log(self, pattern):
        eventually(lambda: re.search(pattern, self.log) or self.process.poll() is not None, 180)
        assert re.search(pattern, self.log), self.log

    def processes(self, name=""):
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if name in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def wait_for_decoders(self, count):
        """Until the Scheduler has this many."""

        def known():
            since_start = self.log.rpartition("The Scheduler has started")[2]
            news = dict(re.findall(r"Decoder (\w+) takes (requests|no more)", since_start))
            return list(news.values()).count("requests")

        eventually(lambda: known() == count == len(self.processes("tokenlift:Decoder")), 120)

    def dashboard(self, path, is_json=True, port=None, **options):
        """Or another of Ray's own ports."""
        port = port or re.search(r"dashboard at \S*//127\.0\.0\.1:(\d+)", self.log)[1]
        token = (self.home / ".ray/auth_token").read_text().strip()
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        answer = Client(int(port)).call(path, headers=headers, **options)
        assert answer.status == 200, answer.text
        return answer.json if is_json and answer.text else answer.text

    def ray_total(self, series, label=""):
        """The sum of a series in Ray's own exporter, which feeds its dashboard."""
        (node,) = self.dashboard("/nodes?view=summary")["data"]["summary"]
        text = self.dashboard("/metrics", is_json=False, port=node["raylet"]["metricsExportPort"])
        return sum(map(float, re.findall(rf"^ray_{series}\{{.*{label}.*\}} (\S+)$", text, re.M)))

    def stop(self, how=signal.SIGINT):
        """Returns the processes that outlived the server, which are then killed."""
        if self.process.poll() is not None:
            return []
        started = [psutil.Process(self.process.pid), *self.processes()]
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if how == signal.SIGINT else os.kill)(self.process.pid, how)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        _, alive = psutil.wait_procs(started, timeout=15)
        left = []
        for process in alive:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    left.append(process.name())
                    process.kill()
        return left


@contextlib.contextmanager
def launch(make_command, **variables):
    """`make_command(home, port)` gives the command line."""
    # Ray's sockets go here, and their paths must stay short.
    folder = tempfile.TemporaryDirectory(prefix="tl", dir="/tmp", ignore_cleanup_errors=True)
    with folder as name, private_serve(Path(name)) as private:
        home, port = Path(name), free_port()
        # Without this file, Ray asks the cloud metadata addresses which cloud it is on.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            **{key: value for key, value in os.environ.items() if not key.startswith("RAY_")},
            "HOME": name,
            "XDG_STATE_HOME": str(home / "state"),
            "RAY_TMPDIR": name,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "1",
            "RAY_DEDUP_LOGS": "0",
            "PYTHONPATH": str(ROOT),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            **private,
            **variables,
        }
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                make_command(home, port),
                cwd=home,
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A test run in the background inherits an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        server = Server(port, home, process)
        try:
            yield server
        finally:
            print(server.log)
            server.stop()


def write_config(home, port, fast_path=True, import_path="tokenlift:build", **args):
    """The file that `tokenlift init` writes, with these sections replaced."""
    config = yaml.safe_load(default_text())
    config["http_options"]["port"] = port
    application = config["applications"][0]
    application["import_path"] = import_path
    application["args"].update(args)
    variables = application["runtime_env"]["env_vars"]  # the controller's too
    if not fast_path:
        del variables["RAY_SERVE_THROUGHPUT_OPTIMIZED"], variables["RAY_SERVE_ENABLE_HA_PROXY"]
    (home / "serve_config.yaml").write_text(yaml.safe_dump(config))
    return home / "serve_config.yaml"


def serve_run(variables=None, **options):
    return launch(
        lambda home, port: [BIN / "serve", "run", write_config(home, port, **options)],
        **(variables or {}),
    )
