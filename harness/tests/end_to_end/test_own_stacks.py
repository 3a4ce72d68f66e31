"""A user's interpreter and image, taken as they are, and several stacks in one run."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from support.engines import derived_image, refusing_port
from support.packages import write_wheel
from support.runs import CONTAINER_RUNTIMES, Project, in_podman, matrix
from trainmatrix.base.errors import BuildError
from trainmatrix.base.files import digest
from trainmatrix.stacks.pythons import Python, choose

FRAMEWORK = 'frameworks = ["core"]\n'
VERSION = "import core\ndef test_version(cell): assert cell.gather(core.VALUE) == ['{}'] * cell.devices"
# A Python that only its owner can reach and only the entrypoint knows, beside one that lacks the framework.
IMAGE = """
FROM {base}
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends python3 python3-venv && useradd -m -u 1234 me
COPY *.whl /
USER me
RUN python3 -m venv --without-pip /home/me/venv && chmod 700 /home/me \\
    && python3 -m zipfile -e /core-1.0-py3-none-any.whl $(echo /home/me/venv/lib/*/site-packages)
WORKDIR /opt
ENV PYTHONPATH=vendor PYTEST_ADDOPTS="-k nothing"
ENTRYPOINT ["/home/me/venv/bin/python", "train.py"]
"""


def environment(folder, *wheels):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    for wheel in wheels:
        shutil.unpack_archive(wheel, next(folder.glob("lib/*/site-packages")), "zip")
    return folder


def files_of(folder):
    return {path: (found.st_size, found.st_mtime_ns) for path in folder.rglob("*") if (found := path.lstat())}


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path / "project", "auto") as project:
        project.suite("mine", FRAMEWORK + matrix("plain", devices=2), VERSION.format("1.0"))
        yield project


@pytest.fixture(scope="module")
def image(engine, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("image"), f"trainmatrix-test/own:{digest(IMAGE)}"
    os.utime(write_wheel(folder, "core", "1.0"), (0, 0))
    (folder / "Dockerfile").write_text(IMAGE.format(base=os.environ.get("TRAINMATRIX_BASE_IMAGE", "debian:12")))
    if not engine.inspect(name):
        subprocess.run(["docker", "build", "--quiet", "--network=host", "--tag", name, folder], check=True)
    return name


def test_an_interpreter_is_used_and_left_as_it_is(project, tmp_path):
    old = [
        write_wheel(tmp_path, name, version) for name, version in [("core", "1.0"), ("pluggy", "0.1"), ("idle", "1")]
    ]
    before = files_of(own := environment(tmp_path / "own env", *old))
    done = project.run("--python", str(own))
    assert (done.returncode, project.record()["runtime"]) == (0, "path"), done.stdout
    stack = project.record()["stack"]["suites"]["mine"]
    assert stack["environment"] == f"{own}/bin/python"
    assert stack["packages"] == {"core": "1.0", "idle": "1", **stack["added"]}
    assert {"pytest", "numpy", "pluggy"} <= stack["added"].keys()
    assert f"pluggy {stack['added']['pluggy']} in place of 0.1" in done.stdout
    assert "core" in stack["imported"] and "idle" not in stack["imported"]
    assert "core 1.0" in (project.results / "latest/summary.md").read_text()

    newer = write_wheel(tmp_path, "core", "2.0", "idle (>=1.*)")  # as old releases write it
    done = project.run("--python", str(own), "--with", str(newer))
    assert (done.returncode, "core 2.0 in place of 1.0" in done.stdout) == (1, True), done.stdout
    assert files_of(own) == before


def test_stacks_stand_side_by_side_and_a_bad_one_stops_no_other(project, tmp_path):
    for version in ("1.0", "2.0"):
        environment(tmp_path / version, write_wheel(tmp_path, "core", version))
    environment(tmp_path / "bare")
    answer = {"path": "python", "prefix": "", "version": "3.8.10", "machine": "", "glibc": ""}
    answer |= {"packages": {}, "modules": [], "variables": {}}
    (tmp_path / "old").write_text(f"#!/bin/sh\necho 'trainmatrix-python:{json.dumps(answer)}'")
    (tmp_path / "old").chmod(0o755)
    stacks = {"prod": "../1.0", "next": "../2.0/bin/python", "bare": "../bare", "old": "../old", "gone": "../gone"}
    stacks |= {"other": shutil.which("true")}
    tables = "".join(f'[stack.{name}]\npython = "{python}"\n' for name, python in stacks.items())
    (project.folder / "trainmatrix.toml").write_text(tables)
    done = project.run()
    outcomes = ["passed", "failed", "skipped", "not-run", "not-run", "not-run"]
    assert project.outcomes() == {
        f"mine/plain/fp32/2+stack={name}": outcome for name, outcome in zip(stacks, outcomes, strict=True)
    }
    assert done.returncode == 1
    for words in (
        "only on stack next, mine/plain/fp32/2: test_version failed",
        "Stack next against prod\n  core 1.0 -> 2.0\n  newly failing: mine/plain/fp32/2 test_version",
        "is Python 3.8.10, and the checks need 3.10 or newer",
        "there is no interpreter at ../gone",
        "true does not start as Python",
        "nothing was proved on the stack bare: core is not installed",
    ):
        assert words in done.stdout
    for report in ("summary.md", "report.html"):
        assert "Stack next against prod" in (project.results / "latest" / report).read_text()
    assert project.run("--stack", "prod").returncode == 0
    with (project.folder / "trainmatrix.toml").open("a") as file:
        file.write("[stack.inherits]")
    assert project.run("--stack", "prod", "--image", "unused").returncode == 0
    assert project.record()["own_stack"] == {}
    assert project.run("--stack", "prod", "--stack", "bare").returncode == 3
    assert "Did you mean prod" in project.run("--stack", "prud").stdout


def test_no_other_environments_code_passes_for_the_stacks(project, tmp_path):
    own = environment(tmp_path / "own", write_wheel(tmp_path, "core", "2.0"))
    (own / "bin/snake").symlink_to((own / "bin/python").resolve())
    for name in own.glob("bin/python*"):
        name.unlink()
    (other := tmp_path / "other/torchrun").parent.mkdir()
    other.write_text(f"#!{sys.executable}\n")
    other.chmod(0o755)
    project.env["PATH"] = f"{other.parent}:{Path(sys.executable).parent}:{project.env['PATH']}"
    (project.folder / "suites/mine/core.py").write_text("VALUE = '1.0'")
    for name, command in {"named": ["python", "-c", "import core"], "other": ["torchrun"]}.items():
        project.suite(name, f'command = {json.dumps(command)}\nverdict = "exit-code"\n' + matrix("plain"), None)
    done = project.run("--python", str(own / "bin/snake"))
    assert [*project.outcomes().values()] == ["passed", "passed", "crashed"], done.stdout
    assert "and not on this stack's" in done.stdout
    assert "suites/mine/core.py, so they say nothing about the installed core" in done.stdout
    assert "core" not in project.record()["stack"]["suites"]["mine"]["imported"]


def test_a_suite_has_stacks_of_its_own(project, tmp_path):
    for version in ("1.0", "2.0"):
        write_wheel(project.folder / "suites/own", "core", version)
    tables = "".join(f'[stack.v{n}]\nwith = "./core-{n}.0-py3-none-any.whl"\n' for n in (1, 2))
    tracks = "import core\ndef test_loss(cell): cell.track('loss', float(core.VALUE), tolerance=0.1)"
    project.suite("own", tables + matrix("plain"), tracks)
    project.runtime = "venv"
    project.run("own")
    assert project.outcomes() == {"own/plain/fp32/1+stack=v1": "passed", "own/plain/fp32/1+stack=v2": "failed"}
    assert project.cells()["own/plain/fp32/1+stack=v2"]["reason"].startswith("test_matches_baseline")


def test_merge_keeps_the_runs_of_a_shell_loop_apart(project, tmp_path):
    project.runtime = "venv"
    for number, version in enumerate(["1.0", "2.0", "2.0"]):
        project.run("--with", str(write_wheel(tmp_path, "core", version)), "--results", f"run-{number}")
    done = project.command("merge", "run-0/latest", "run-1/latest", "run-2/latest", "--out", "merged")
    cells = json.loads((project.folder / "merged/results.json").read_text())["cells"]
    assert [(cell["id"], cell["outcome"], len(cell["earlier"])) for cell in cells] == [
        ("mine/plain/fp32/2+stack=core-1.0", "passed", 0),
        ("mine/plain/fp32/2+stack=core-2.0", "failed", 1),
    ]
    assert (done.returncode, "only on stack core-2.0" in done.stdout) == (1, True)

    project.runtime = "auto"
    project.run("--requirements", "absent.txt", "--results", "unbuilt")
    project.run("--python", str(environment(tmp_path / "own", write_wheel(tmp_path, "core", "1.0"))))
    assert (
        "2 cells: 1 passed, 1 not-run"
        in project.command("merge", "results/latest", "unbuilt/latest", "--out", "both").stdout
    )


def test_a_check_that_the_other_stack_skipped_clears_no_stack(project):
    tests = "import os, pytest\ndef test_a(): pass\ndef test_b(): assert not (os.getenv('B') or pytest.skip())"
    project.suite("own", "[stack.a]\n[stack.b]\nenv.B = 1\n" + matrix("plain"), tests)
    project.runtime = "current"
    done = project.run("own")
    assert (done.returncode, "only on stack" in done.stdout) == (1, False)


def test_two_pythons_off_the_path_are_not_chosen_between():
    def python(prefix, *modules):
        same = {"where": "it", "version": "3.12.0", "machine": "", "glibc": "", "packages": {}}
        return Python(
            path=f"{prefix}/bin/python", prefix=prefix, modules=modules, variables={"PATH": "/usr/bin"}, **same
        )

    assert choose([python("/usr", "torch"), python("/a", "torch")], ["torch"]).prefix == "/usr"
    assert choose([python("/usr"), python("/a", "torch")], ["torch"]).prefix == "/a"
    conda = [python("/usr"), python("/c"), python("/c/envs/train")]
    assert choose(conda, ["torch"], ["/c/bin/conda", "run", "-n", "train"]).prefix == "/c/envs/train"
    assert choose(conda, ["torch"], ["/usr/bin/tini", "--", "/c/bin/python", "train.py"]).prefix == "/c"
    with pytest.raises(BuildError, match="/a/bin/python and /b/bin/python"):
        choose([python("/a", "torch"), python("/b", "torch")], ["torch"])


@pytest.mark.docker
def test_an_export_of_an_own_image_has_no_password_and_leaves_its_tags(engine, image, project, index):
    before = engine.inspect(image)["RepoTags"]
    wheel = f"{index[0].replace('//', '//me:hunter2@')}/addon/addon-1.0-py3-none-any.whl"
    options = ["--image", image, "--with", f"addon @ {wheel}"]
    done = project.command("build", "--suites", "suites", "--export", "export", *options)
    assert (done.returncode, engine.inspect(image)["RepoTags"]) == (0, before), done.stdout
    files = list((project.folder / "export").rglob("*.json"))
    assert files and not [path for path in files if "hunter2" in path.read_text()]
    assert project.run("--from", "export", *options).returncode == 0
    assert "addon" in project.record()["stack"]["suites"]["mine"]["added"]
    (entry,) = json.loads((project.folder / "export/export.json").read_text())["entries"].values()
    engine.api.remove_image(entry["image"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--image", "x", "--requirements", "y"], "both an image and requirements"),
        (["--image", "x", "--python", "3.12"], "taken with its own Python"),
        (["--image", "x", "--runtime", "venv"], "Use --runtime docker or podman or apptainer"),
        (["--python", sys.executable, "--runtime", "docker"], "Use --runtime path"),
        (["--requirements", "x", "--runtime", "current"], "cannot be used with --runtime current"),
        (["--mount", "absent"], "--mount names absent, which does not exist"),
        (["--from", "suites"], "has no export.json"),
    ],
)
def test_options_that_contradict_are_bad_usage(project, options, words):
    done = project.run(*options)
    assert (done.returncode, words in done.stdout) == (2, True), done.stdout


@pytest.mark.parametrize("runtime", CONTAINER_RUNTIMES)
def test_an_image_is_used_and_left_as_it_is(engine, image, tmp_path, runtime):
    before = engine.inspect(image)["Id"]
    inside = "import os\ndef test_variables(): assert os.environ['PYTHONPATH'].endswith('/vendor')\n"
    with Project(tmp_path, runtime) as project:
        if runtime == "podman":
            in_podman(image)
        project.suite("mine", FRAMEWORK + matrix("plain", devices=2), inside + VERSION.format("1.0"))
        project.suite("by-name", 'command = ["pytest", "--junitxml=$TRAINMATRIX_JUNIT"]\n' + matrix("plain"))
        project.suite("lacking", 'frameworks = ["core", "other"]\n' + matrix("plain"))
        done = project.run("--image", image)
        assert [*project.outcomes().values()] == ["passed", "skipped", "passed"], done.stdout
        stack = project.record()["stack"]["suites"]["mine"]
        assert (stack["environment"], stack["image_digest"]) == (image, before)
        assert stack["packages"] == {"core": "1.0", **stack["added"]}
        assert f"entrypoint of {image} was not run" in done.stdout
        assert "The image's PYTEST_ADDOPTS does not reach" in done.stdout
        assert stack["interpreter"] == "/home/me/venv/bin/python"
        assert project.leftovers() == []
    assert engine.inspect(image)["Id"] == before


@pytest.mark.docker
def test_two_builds_of_an_image_are_two_stacks_although_their_packages_agree(engine, image, project):
    project.suite("mine", FRAMEWORK + matrix("a", "b"))
    for number in (1, 2):
        with derived_image(engine, image, BUILD=str(number)) as rebuilt:
            options = ["mine", "--image", rebuilt, "--python", "/home/me/venv"]
            assert project.run(*options, "--shard", f"{number}/2", "--results", f"shard-{number}").returncode == 0
            project.run(*options, "--results", f"whole-{number}")
    done = project.command("merge", "shard-1/latest", "shard-2/latest", "--out", "shards")
    assert (done.returncode, "differ in the image of mine" in done.stdout) == (3, True), done.stdout
    assert "4 cells: 4 passed" in project.command("merge", "whole-1/latest", "whole-2/latest", "--out", "both").stdout


@pytest.mark.docker
def test_an_image_that_is_absent_or_has_no_python_stops_no_other(engine, image, project):
    base = os.environ.get("TRAINMATRIX_BASE_IMAGE", "debian:12")
    nobody = f"{image}-nobody"
    subprocess.run(
        ["docker", "build", "--quiet", "--tag", nobody, "-"], input=f"FROM {image}\nUSER absent".encode(), check=True
    )
    with refusing_port() as port:
        images = {
            "good": image,
            "nobody": nobody,
            "absent": f"127.0.0.1:{port}/x",
            "empty": base,
            "file": "x.sif",
            "invalid": "A B",
        }
        tables = "".join(f'[stack.{name}]\nimage = "{given}"\n' for name, given in images.items())
        (project.folder / "trainmatrix.toml").write_text(tables)
        done = project.run()
    assert ([*project.outcomes().values()], done.returncode) == (["passed", *["not-run"] * 5], 3), done.stdout
    unstartable, absent, empty, file, invalid = project.record()["problems"]
    assert f"the image {nobody} does not start" in unstartable
    assert f"there is no image 127.0.0.1:{port}/x on this machine, and it cannot be pulled" in absent
    assert f"the image {base} has no Python" in empty
    assert "x.sif" in file and "there is no image A B" in invalid


@pytest.mark.docker
def test_a_base_image_with_a_framework_is_warned_of_and_lends_its_python(engine, tmp_path):
    with Project(tmp_path, "docker") as project:
        project.suite("mine", matrix("plain"))
        assert "no cell uses" not in project.run().stdout
        system = project.record()["stack"]["suites"]["mine"]
        write_wheel(tmp_path / "image", "torch", "1.0")
        install = (
            "cd /usr/lib/python3/dist-packages && /usr/bin/python3 -m zipfile -e /torch*.whl . && userdel trainmatrix"
        )
        (tmp_path / "image/Dockerfile").write_text(
            f"FROM {system['environment']}\nUSER root\nCOPY *.whl /\nRUN {install}"
        )
        base = f"trainmatrix-test/{uuid.uuid4().hex}"
        subprocess.run(["docker", "build", "--quiet", "--network=none", "--tag", base, tmp_path / "image"], check=True)
        done = project.run("--base-image", base, "--python", system["python"].rpartition(".")[0])
        assert done.returncode == 0, done.stdout
        assert f"--base-image {base} has torch 1.0, which no cell uses" in project.record()["notes"][0]


@pytest.mark.parametrize("runtime", ["venv", *CONTAINER_RUNTIMES])
def test_an_export_runs_with_no_index_and_empty_caches(tmp_path, runtime):
    with Project(tmp_path / "connected", runtime) as connected, Project(tmp_path / "site", runtime) as site:
        suite = connected.suite(
            "mine",
            'requirements = ["./core-1.0-py3-none-any.whl"]\n' + matrix("plain", devices=2),
            VERSION.format("1.0"),
        )
        write_wheel(suite, "core", "1.0")
        connected.suite("other", matrix("plain"))
        done = connected.command("build", "--suites", "suites", "--runtime", runtime, "--export", "export")
        assert done.returncode == 0, done.stdout
        assert "Nothing is overwritten" in connected.command("build", "--export", "export").stdout
        connected.folder.rename(site.folder)
        entries = json.loads((site.folder / "export/export.json").read_text())["entries"].values()
        if runtime in ("docker", "podman"):
            subprocess.run(
                [runtime, "rmi", next(each["image"] for each in entries if each["build"] == "mine")], check=True
            )
        with refusing_port() as port:
            site.env |= {"TRAINMATRIX_CACHE": str(tmp_path / "cache"), "UV_CACHE_DIR": str(tmp_path / "uv")}
            site.env |= {"UV_DEFAULT_INDEX": f"http://127.0.0.1:{port}", "UV_HTTP_RETRIES": "0"}
            done = site.run("mine", "--from", "export")
            assert site.outcomes() == {"mine/plain/fp32/2": "passed"}, done.stdout
            write_wheel(site.folder / "suites/mine", "core", "1.0", "changed")
            assert "has nothing for mine with these options" in site.run("mine", "--from", "export").stdout
        if runtime == "venv":
            own = environment(tmp_path / "harness")
            install = ["pip", "install", "--quiet", "--python", own, "--no-index", "--find-links=export/trainmatrix"]
            subprocess.run([sys.executable, "-m", "uv", *install, "trainmatrix"], cwd=site.folder, check=True)
            run = [own / "bin/trainmatrix", "run", "other", "--suites=suites", "--from=export"]
            assert site.finish(site.spawn(run)).returncode == 0
            assert "torch/ddp" in site.finish(site.spawn([run[0], "plan"])).stdout


@pytest.mark.parametrize("runtime", CONTAINER_RUNTIMES)
def test_mounted_paths_are_readable_at_their_own_place(tmp_path, runtime):
    tests = f"""
        import pathlib, pytest
        def test_reads():
            assert pathlib.Path("../../beside").read_text() + pathlib.Path("{tmp_path}/my data/x").read_text() == "ab"
            assert not pathlib.Path("{tmp_path}/unnamed").exists()
            with pytest.raises(OSError):
                open("{tmp_path}/my data/x", "a")
    """
    with Project(tmp_path / "project", runtime) as project:
        project.suite("mine", matrix("plain", devices=2), tests)
        (tmp_path / "my data").mkdir(mode=0o700)
        for path, text in {"project/beside": "a", "my data/x": "b", "unnamed": "c"}.items():
            Path(tmp_path, path).write_text(text)
            Path(tmp_path, path).chmod(0o600)
        for beside in (".", "beside"):
            done = project.run("--mount", beside, "--mount", "../my data")
            assert done.returncode == 0, done.stdout
