"""Real images and containers, with no framework in them."""

import contextlib
import json
import math
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from support.engines import derived_image
from support.packages import write_project
from support.runs import CONTAINER_RUNTIMES, Project, in_podman, matrix, wait_for
from trainmatrix.base.errors import BuildError, MachineryError
from trainmatrix.base.resources import IMAGES
from trainmatrix.runtimes import open_runtime
from trainmatrix.runtimes.containers import apptainer, specs
from trainmatrix.runtimes.containers import runtime as container_runtime
from trainmatrix.runtimes.containers.attached import AttachedWorker
from trainmatrix.runtimes.containers.engine import connect
from trainmatrix.runtimes.containers.engines import DockerRuntime
from trainmatrix.runtimes.containers.launching import OWNER_LABEL, Containers, created, gpu_requests, owner, variables
from trainmatrix.runtimes.containers.podman import Podman
from trainmatrix.runtimes.containers.specs import image_variables
from trainmatrix.stacks.needs import Needs, RuntimeOptions
from trainmatrix.workflows.clean import old_containers, old_images

pytestmark = pytest.mark.docker

CONFINEMENT = """
import getpass, os, pathlib, re, shutil, socket, sys
import pytest

def test_confinement():
    assert getpass.getuser() and os.environ["ODD"] == "a,b=$HOME\\n`c` 'd"
    assert [name for _, name in socket.if_nameindex() if name.startswith("e")] == []
    assert socket.gethostbyname(socket.gethostname()) == "127.0.0.1"
    if os.environ["RUNTIME"] != "apptainer":  # which runs as whoever starts it
        assert os.getuid() != 0 and "CapEff:\\t0000000000000000" in pathlib.Path("/proc/self/status").read_text()
    assert re.search("init|trainmatrix_kit.worker", pathlib.Path("/proc/1/cmdline").read_text())
    assert shutil.disk_usage("/dev/shm").total >= 2**30
    assert "OF_THE_HOST" not in os.environ
    assert os.environ["PYTHONPATH"].endswith(":/given")
    assert os.environ["PATH"].split(":")[0] == os.path.dirname(sys.executable)
    (pathlib.Path.home() / "file").touch()
    pathlib.Path("/tmp/file").touch()
    for path in "new", __file__, sys.modules["trainmatrix_kit"].__file__:
        with pytest.raises(OSError):
            open(path, "a")
    with pytest.raises(ImportError):
        import trainmatrix
"""


def runtime(images=IMAGES, **changes):
    base = os.environ.get("TRAINMATRIX_BASE_IMAGE")
    options = RuntimeOptions(run=uuid.uuid4().hex, accelerator="cpu", base_image=base)
    return contextlib.closing(DockerRuntime(connect(), replace(options, **changes), images))


@pytest.fixture(scope="module")
def environment(engine, tmp_path_factory):
    with runtime() as opened:
        yield opened.prepare(Needs(suite="tiny", directory=tmp_path_factory.mktemp("tiny")), lambda _: None)


@pytest.mark.parametrize("name", CONTAINER_RUNTIMES)
def test_a_cell_is_confined_whether_its_suite_is_mounted_or_copied(tmp_path, name):
    with Project(tmp_path / "a b, é:c", name) as project:
        project.env["OF_THE_HOST"] = "1"
        project.suite("open", matrix("plain", devices=2), CONFINEMENT)
        project.suite("private", matrix("plain"), CONFINEMENT).chmod(0o700)
        before = set((project.folder / "suites").rglob("*"))
        done = project.run("--env", "PYTHONPATH=/given", "--env", f"RUNTIME={name}", "--env", "ODD=a,b=$HOME\n`c` 'd")
        assert project.outcomes() == {"open/plain/fp32/2": "passed", "private/plain/fp32/1": "passed"}, done.stdout
        assert set((project.folder / "suites").rglob("*")) == before
        assert project.leftovers() == []


def test_long_lines_arrive_whole_and_the_end_is_told(engine, environment):
    code = "import sys; print(input() * 3); print('why', file=sys.stderr); print('cut', end=''); sys.exit(5)"
    spec = environment.container(["python", "-c", code], {}, [])
    with created(engine, spec) as container, contextlib.closing(AttachedWorker(engine, container)) as worker:
        worker.send(b"x" * 300_000 + b"\n")
        assert list(worker.lines()) == [b"x" * 900_000 + b"\n"]
        assert (str(worker.ending()), worker.log()) == ("exited with code 5", "why\n")
        with pytest.raises(OSError, match="ended"):
            worker.send(b"more\n")


def test_a_kill_for_memory_is_reported_though_the_container_removes_itself(engine, environment):
    spec = environment.container(["python", "-c", "b'x' * 2**29"], {}, [])
    with created(engine, spec) as container:
        engine.api.update_container(container, mem_limit="64m", memswap_limit="64m")
        with contextlib.closing(AttachedWorker(engine, container)) as worker:
            assert list(worker.lines()) == []
            assert str(worker.ending()) == "was killed for memory"


@pytest.mark.parametrize("name", CONTAINER_RUNTIMES)
def test_the_container_goes_when_the_harness_is_killed(tmp_path, name):
    with Project(tmp_path, name) as project:
        project.suite("slow", matrix("plain"), "import time\ndef test_one(): pass\ndef test_two(): time.sleep(600)")
        process = project.start()
        project.wait_for_checks(process, "slow/plain/fp32/1")
        assert project.leftovers()
        process.kill()
        wait_for(lambda: not project.leftovers(), 60, "the container to remove itself")


@pytest.mark.parametrize("files", [1, 40])
def test_sigterm_while_a_large_suite_is_copied_in_leaves_no_container(engine, environment, tmp_path, files):
    with Project(tmp_path, "docker") as project:
        suite = project.suite("large", matrix("plain"))
        for number in range(files):
            with (suite / f"data-{number}").open("wb") as file:
                file.truncate(4 * 2**30 // files)
        suite.chmod(0o700)
        process = project.start()
        wait_for(lambda: [each for each in project.containers() if "large" in str(each.attrs["Config"])], 300, "a copy")
        process.send_signal(signal.SIGTERM)
        assert project.finish(process).returncode == 130
        wait_for(lambda: not project.leftovers(), 30, "the engine to finish the removal")


def test_an_upload_that_is_given_up_leaves_no_container(engine, environment, monkeypatch):
    containers, upload = Containers(engine), engine.api.put_archive
    closer = threading.Thread(target=containers.close)

    def close_midway(chunks):
        yield next(chunks)
        closer.start()
        closer.join()
        yield from chunks

    monkeypatch.setattr(engine.api, "put_archive", lambda *given: upload(*given[:2], close_midway(given[2])))
    (folder := environment.needs.directory / "private").mkdir(mode=0o700)
    (folder / "data").write_bytes(bytes(2**22))
    spec = replace(environment.container(["true"], {}, []), folders={"/data": folder})
    with pytest.raises(MachineryError, match="the run ended"), containers.created(spec):
        pass
    shutil.rmtree(folder)
    assert not engine.api.containers(all=True, filters={"label": f"trainmatrix.run={environment.run}"})


def test_under_selinux_folders_are_copied_and_not_mounted(engine, environment):
    spec = environment.container(["python", "-c", "import trainmatrix_kit; print('read')"], {}, [])
    with created(replace(engine, selinux=True, shares_files=True), spec) as container:
        assert engine.api.inspect_container(container)["Mounts"] == []
        with contextlib.closing(AttachedWorker(engine, container)) as worker:
            assert list(worker.lines()) == [b"read\n"]


@pytest.mark.parametrize(
    ("base", "given", "seen"),
    [
        ("/usr/local/cuda/lib64", {}, ""),
        (
            "/usr/local/nvidia/lib:/usr/local/cuda-12.8/lib64/:/usr/local/cuda/compat",
            {},
            "/usr/local/nvidia/lib:/usr/local/cuda/compat",
        ),
        ("/usr/local/cuda/lib64", {"LD_LIBRARY_PATH": "/usr/local/cuda/lib64:/mine"}, "/usr/local/cuda/lib64:/mine"),
    ],
)
def test_the_base_images_cuda_libraries_do_not_displace_those_of_the_wheels(engine, environment, base, given, seen):
    with derived_image(engine, environment.name, LD_LIBRARY_PATH=base) as name:
        image = replace(environment.image, id=name, variables=image_variables(engine.api.inspect_image(name)))
        spec = replace(environment, image=image).container(["printenv", "LD_LIBRARY_PATH"], given, [])
        with created(engine, spec) as container, contextlib.closing(AttachedWorker(engine, container)) as worker:
            assert list(worker.lines()) == [f"{seen}\n".encode()]


def test_the_engines_own_builder_is_used_after_docker_buildx_install(engine, environment, images, monkeypatch):
    for name in "Dockerfile", "network.sh":
        shutil.copy(IMAGES / name, images)
    usual, settings = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker"), images.parent / "docker"
    settings.mkdir()
    chosen = {"aliases": {"builder": "buildx"}, "cliPluginsExtraDirs": [str(usual / "cli-plugins")]}
    (settings / "config.json").write_text(json.dumps(chosen))
    monkeypatch.setenv("DOCKER_HOST", engine.address)
    monkeypatch.setenv("DOCKER_CONFIG", str(settings))
    other = ["docker", "buildx", "create", "--use", "--driver=remote", f"unix://{settings}/absent.sock"]
    subprocess.run(other, check=True)
    # A marker that is never true gives the image a tag of its own.
    (images / "base/requirements.lock").write_text(f"tool==1.0\nhub==1.0 ; os_name == '{uuid.uuid4().hex}'\n")
    with runtime(images) as opened:
        made = opened.prepare(Needs(suite="mine", directory=settings), lambda _: None)
    engine.api.remove_image(made.name)
    assert made.built


def test_without_a_gpu_the_base_is_not_nvidias(engine, tmp_path, monkeypatch):
    def refuse(_, name):
        raise MachineryError(name)

    monkeypatch.setattr("trainmatrix.runtimes.containers.engine.Engine.inspect", refuse)
    for accelerator, base in ("cpu", "ubuntu:24.04"), ("cuda", "nvidia/cuda:13.0.2-devel-ubuntu24.04"):
        with runtime(base_image=None, accelerator=accelerator) as opened, pytest.raises(MachineryError, match=base):
            opened.prepare(Needs(suite="tiny", directory=tmp_path), pytest.fail)


@pytest.mark.parametrize("name", CONTAINER_RUNTIMES)
def test_only_a_worker_that_spans_nodes_gets_the_network_infiniband_and_the_shared_folder(tmp_path, name, monkeypatch):
    Project(tmp_path, name)  # which skips where the runtime is absent
    if os.geteuid():
        pytest.skip("making a device file needs root")
    (devices := tmp_path / "infiniband").mkdir()
    os.mknod(devices / "uverbs0", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
    monkeypatch.setattr(specs, "INFINIBAND", devices)
    (shared := tmp_path / "shared").mkdir(0o700)
    (suite := tmp_path / "suite").mkdir()
    base = os.environ.get("TRAINMATRIX_BASE_IMAGE")
    look = f"echo $(uname -n) $(readlink /proc/self/ns/net) $(ls {devices}) $(touch {shared}/file && echo written)"
    monkeypatch.setattr(container_runtime, "WORKER_ARGUMENTS", ("-c", f"import os; os.system({look!r})"))
    with open_runtime(
        name, RuntimeOptions(run=uuid.uuid4().hex, accelerator="cpu", base_image=base, shared=shared)
    ) as opened:
        environment, seen = opened.prepare(Needs(suite="tiny", directory=suite), lambda _: None), {}
        for spans in (False, True):
            with environment.worker({}, [], spans=spans) as worker:
                seen[spans] = b"".join(worker.lines()).decode().split()
    network = os.readlink("/proc/self/ns/net")
    assert seen[True] == [socket.gethostname(), network, "uverbs0", "written"]
    assert (seen[False][0], len(seen[False]), network in seen[False]) == ("trainmatrix", 2, False)


def test_gpus_are_asked_for_by_uuid(engine, environment):
    classic = replace(engine, cdi_devices=frozenset(), podman=False)
    cdi = replace(engine, cdi_devices=frozenset({"nvidia.com/gpu=GPU-a"}))
    assert [(each.driver, each.device_ids) for each in gpu_requests(classic, ["GPU-a"])] == [("nvidia", ["GPU-a"])]
    assert [(each.driver, each.device_ids) for each in gpu_requests(cdi, ["GPU-a"])] == [
        ("cdi", ["nvidia.com/gpu=GPU-a"])
    ]
    assert variables(classic, environment.container(["true"], {}, []))["NVIDIA_VISIBLE_DEVICES"] == "void"
    with pytest.raises(MachineryError, match="could not start a container"), environment.worker({}, ["GPU-absent"]):
        pass
    assert not engine.api.containers(all=True, filters={"label": f"trainmatrix.run={environment.run}"})


def test_podman_and_apptainer_are_given_gpus_by_uuid(environment, tmp_path):
    spec = environment.container(["true"], {"LD_LIBRARY_PATH": "/mine"}, ["GPU-a", "GPU-b"])
    assert "--nv" in apptainer.options(spec, {}, tmp_path)
    assert "--nv" not in apptainer.options(replace(spec, gpus=()), {}, tmp_path)
    given = apptainer.variables(spec)
    assert given["APPTAINERENV_CUDA_VISIBLE_DEVICES"] == "GPU-a,GPU-b"
    assert given["APPTAINERENV_LD_LIBRARY_PATH"] == "/mine:/.singularity.d/libs"
    if not shutil.which("podman"):
        pytest.skip("podman is not installed")
    in_podman(environment.name)
    with Podman().worker(replace(spec, image=environment.name)) as worker:
        assert (list(worker.lines()), worker.ending().code > 0) == ([], True)
        assert "nvidia.com/gpu=GPU-a" in worker.log()


def test_an_old_driver_is_refused_before_anything_is_pulled(engine, tmp_path):
    with (
        runtime(base_image=None, accelerator="cuda", driver="545.23.08") as opened,
        pytest.raises(MachineryError, match=r"needs NVIDIA driver 580 or newer.*use --cuda 12\.8$"),
    ):
        opened.prepare(Needs(suite="tiny", directory=tmp_path), pytest.fail)


def test_layers_are_shared_and_a_mirrors_password_stays_out(engine, environment, images, index, monkeypatch):
    for name in "Dockerfile", "network.sh":
        shutil.copy(IMAGES / name, images)
    monkeypatch.setenv("UV_DEFAULT_INDEX", index[0].replace("//", "//me:hunter2@"))
    # A value of its own, so that the engine's build cache cannot answer in place of the mirror.
    write_project(images.parent / "lib", "mylib", uuid.uuid4().hex)
    needs = Needs(suite="mine", directory=images.parent, requirements=("./lib", "addon"))
    tags = []

    def build(needs):
        with runtime(images) as opened:
            return opened.prepare(
                needs, lambda line: line.startswith("building trainmatrix/") and tags.append(line[9:])
            )

    try:
        made = build(needs)
        assert "Basic bWU6aHVudGVyMg==" in index[1]
        assert not build(needs).built
        parent = build(replace(needs, requirements=()))
        layers = [engine.api.inspect_image(each.name)["RootFS"]["Layers"] for each in (parent, made)]
        assert layers[1][:-1] == layers[0]
        assert "hunter2" not in str([engine.api.inspect_image(made.name), engine.api.history(made.name)])
        search = (
            "python -c 'import mylib, addon' && ! grep -rls -e hunter2 -e bWU6aHVudGVy /opt/venv /run /root /tmp /etc"
        )
        command = ["docker", "run", "--rm", "--network=none", "--user=root", made.name, "sh", "-c", search]
        assert subprocess.run(command, check=False).returncode == 0

        (images / "base/requirements.lock").write_text("tool==404")
        with pytest.raises(BuildError, match=r"(?s)building trainmatrix/base:.*tool==404"):
            build(replace(needs, requirements=()))
    finally:
        removed = [each.name for each in old_images(engine, math.inf) if each.name in tags and each.remove()]
    assert made.name in removed


def test_only_a_container_whose_owner_is_dead_is_an_orphan(engine, environment):
    dead = subprocess.Popen([sys.executable, "-c", ""])
    dead.wait()
    owners = [{OWNER_LABEL: f"{owner().rpartition('|')[0]}|{dead.pid}"}, {OWNER_LABEL: owner()}, {}]
    made = [engine.api.create_container(environment.name, ["true"], labels=labels)["Id"][:12] for labels in owners]
    try:
        assert [each.name for each in old_containers(engine) if each.name in made] == made[:1]
    finally:
        for container in made:
            engine.api.remove_container(container)
