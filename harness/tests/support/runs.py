"""Driving the real `trainmatrix` command on tiny suites that need no framework."""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import pytest

from trainmatrix.config.suites import Matrix, Suite
from trainmatrix.runtimes.containers.podman import Podman

COMMAND = (sys.executable, "-m", "trainmatrix")
CONTAINER_RUNTIMES = [pytest.param(name, marks=pytest.mark.docker) for name in ("docker", "podman", "apptainer")]
ISOLATED_RUNTIMES = ["venv", *CONTAINER_RUNTIMES]
# Every process of a run inherits it, also in a container, which is how the ones left behind are found.
MARK = "RUN_UNDER_TEST"
_KEPT = ("TRAINMATRIX_CACHE", "TRAINMATRIX_BASE_IMAGE")


@functools.cache
def engine():
    import docker

    try:
        client = docker.from_env(timeout=30)
        client.ping()
    except (docker.errors.DockerException, OSError):
        return None
    return client


def in_podman(image):
    """Podman has a store of its own, where the name may stand for another build of the image. No test pulls."""
    held = (podman := Podman()).inspect(image)
    if not held or f"sha256:{held['Id']}" != engine().api.inspect_image(image)["Id"]:
        saved = b"".join(engine().api.get_image(image))
        subprocess.run(["podman", "load", "--quiet"], input=saved, env=podman.environ, check=True, capture_output=True)


def write_suite(folder, toml, tests="def test_nothing(): pass", **files):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "suite.toml").write_text(textwrap.dedent(toml))
    for name, text in {"test_it": tests, **files}.items():
        if text is not None:
            (folder / f"{name}.py").write_text(textwrap.dedent(text))
    return folder


def suite_of(name, directory=Path(), **axes):
    """A suite that has no files."""
    return Suite.model_construct(name=name, directory=directory, matrix=Matrix(**axes))


def matrix(*strategies, devices=1):
    return f"[matrix]\nstrategy = {json.dumps(strategies)}\ndevices = {devices}\n"


def wait_for(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s for {what}"
        time.sleep(0.1)
    return found


class Project:
    """A folder with `suites/` and `results/`, in which the command runs."""

    def __init__(self, folder, runtime="current"):
        if runtime in ("docker", "podman", "apptainer") and engine() is None:
            pytest.skip("no Docker engine answers")
        if runtime in ("podman", "apptainer") and not shutil.which(runtime):
            pytest.skip(f"{runtime} is not installed")
        if runtime == "podman" and (base := os.environ.get("TRAINMATRIX_BASE_IMAGE")):
            in_podman(base)
        self.folder, self.runtime = Path(folder), runtime
        self.results = self.folder / "results"
        self.mark = uuid.uuid4().hex
        self.env = {name: value for name, value in os.environ.items() if name in _KEPT or "TRAINMATRIX" not in name}
        self.env.pop("GITHUB_ACTIONS", None)
        self.env.pop("GITHUB_STEP_SUMMARY", None)
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            with process:
                process.kill()
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for container in self.containers():
            container.remove(force=True)

    def suite(self, name, *args, **files):
        return write_suite(self.folder / "suites" / name, *args, **files)

    def arguments(self, *extra):
        accelerator = [] if "--accelerator" in extra else ["--accelerator", "cpu"]
        places = ["--suites", str(self.folder / "suites"), "--runtime", self.runtime]
        return [*places, *accelerator, "--env", f"{MARK}={self.mark}", *extra]

    def spawn(self, command, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            command, cwd=self.folder, env=self.env, text=True, start_new_session=True, **streams | options
        )
        self._started.append(process)
        return process

    def start(self, *extra, **options):
        return self.spawn([*COMMAND, "run", *self.arguments(*extra)], **options)

    def finish(self, process):
        output = process.communicate(timeout=900)[0] or ""
        self._started.remove(process)
        assert "Traceback (most recent call last)" not in output, output
        return subprocess.CompletedProcess(process.args, process.returncode, output)

    def run(self, *extra, **options):
        return self.finish(self.start(*extra, **options))

    def command(self, *words):
        return self.finish(self.spawn([*COMMAND, *words]))

    def record(self):
        return json.loads((self.results / "latest/results.json").read_text())

    def cells(self):
        return {cell["id"]: cell for cell in self.record()["cells"]}

    def outcomes(self):
        return {name: cell["outcome"] for name, cell in self.cells().items()}

    def events(self, kind):
        with contextlib.suppress(FileNotFoundError):
            *lines, _ = (self.results / "latest/journal.jsonl").read_bytes().split(b"\n")
            return [event for event in map(json.loads, lines) if event["kind"] == kind]
        return []

    def wait_for_checks(self, process, *cells):
        """Until each of these cells has ended a check."""

        def there():
            assert process.poll() is None, process.communicate()[0]
            return {event["cell"] for event in self.events("check-ended")} >= set(cells)

        wait_for(there, 600, f"a check of {cells}")

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(MARK) == self.mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def containers(self):
        if self.runtime != "docker" or not self.results.is_dir():
            return []
        labels = [f"trainmatrix.run={run.name}" for run in self.results.iterdir()]
        listed = functools.partial(engine().containers.list, all=True, ignore_removed=True)
        return [container for label in labels for container in listed(filters={"label": label})]

    def leftovers(self):
        found = [*self.processes(), *self.containers()]
        for run in self.results.iterdir() if self.runtime == "podman" and self.results.is_dir() else ():
            found += (
                Podman().call("ps", "--all", "--quiet", f"--filter=label=trainmatrix.run={run.name}").stdout.split()
            )
        return found


def press_ctrl_c(process):
    """A terminal signals the whole foreground group."""
    os.killpg(process.pid, signal.SIGINT)
