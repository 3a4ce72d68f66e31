"""Real uv environments, of packages that weigh nothing."""

import math
import os
import pkgutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from uv import find_uv_bin

from support.packages import commit_all, write_image, write_project
from trainmatrix import runtimes
from trainmatrix.base.errors import BuildError, UsageError
from trainmatrix.config import settings
from trainmatrix.config.settings import Settings
from trainmatrix.execution.builds import runtime_for
from trainmatrix.execution.sites import SITES
from trainmatrix.planning.hardware import Hardware
from trainmatrix.runtimes import open_runtime
from trainmatrix.runtimes.containers.engine import NoEngineError
from trainmatrix.runtimes.venv import VenvRuntime
from trainmatrix.stacks.needs import Needs, RuntimeOptions
from trainmatrix.stacks.requirements import Local
from trainmatrix.stacks.sources import local_source
from trainmatrix.workflows.clean import old_environments

OPTIONS = RuntimeOptions(run="test", accelerator="cpu")


def runtime(images):
    return closing(VenvRuntime(OPTIONS, images))


def prepare(images, *overrides, image="core", directory=None, requirements=()):
    needs = Needs(
        suite="mine", directory=directory or images.parent, image=image, requirements=requirements, overrides=overrides
    )
    with runtime(images) as opened:
        return opened.prepare(needs, lambda _: None)


def value(environment, module):
    code = f"import {module}; print({module}.VALUE)"
    return subprocess.check_output([environment.python, "-IBc", code], text=True).strip()


def test_runs_at_once_build_one_environment_and_a_later_one_builds_nothing(images):
    with ThreadPoolExecutor() as pool:
        made = list(pool.map(lambda _: prepare(images), range(3)))
    assert sorted(each.built for each in made) == [False, False, True]
    assert {value(each, "core") for each in made} == {"2.0"}
    assert not prepare(images).built


def test_bytecode_is_shared_only_for_the_same_source(images):
    def compiled(environment, module):
        (path,) = environment.bin_folder.parent.glob(f"lib/*/site-packages/__pycache__/{module}.*.pyc")
        return path

    first, second = prepare(images), prepare(images, "core==3.0")
    assert compiled(first, "tool").samefile(compiled(second, "tool"))
    assert not compiled(first, "core").samefile(compiled(second, "core"))
    assert value(second, "core") == "3.0"


def test_a_folder_is_rebuilt_when_it_changes_but_not_for_its_suite_and_is_never_written(images):
    library = write_project(images.parent / "my lib, é:1", "mylib", "one")
    suite = library / "suite"
    suite.mkdir()
    before = set(library.rglob("*"))

    def again():
        return prepare(images, image=None, directory=suite, requirements=("..",))

    assert value(again(), "mylib") == "one"
    assert set(library.rglob("*")) == before
    (suite / "test_it.py").write_text("# edited")
    assert not again().built
    write_project(library, "mylib", "two")
    assert value(again(), "mylib") == "two"


def test_a_folders_ignored_data_is_left_out_but_not_its_generated_code(tmp_path):
    library = write_project(tmp_path / "library", "mylib", "one")
    (library / ".gitignore").write_text("data/\ngenerated/\n")
    for name in "data/big.bin", "package/generated/code.py", "package/__init__.py":
        (library / name).parent.mkdir(parents=True, exist_ok=True)
        (library / name).touch()
    commit_all(library)
    source = local_source(Local(path=library, extras=""), tmp_path / "suite")
    source.copy_into(tmp_path)
    assert (tmp_path / source.path / "package/generated/code.py").exists()
    assert not (tmp_path / source.path / "data").exists()


def test_a_git_url_follows_its_branch_and_a_tag_stays(images):
    repository = write_project(images.parent / "repository", "core", "tagged")
    commit_all(repository, "v1")
    assert value(prepare(images, f"git+{repository.as_uri()}"), "core") == "tagged"
    commit_all(write_project(repository, "core", "newer"))
    assert value(prepare(images, f"git+{repository.as_uri()}"), "core") == "newer"
    assert not prepare(images, f"git+{repository.as_uri()}@v1").built
    with pytest.raises(BuildError, match="no branch, tag or commit 'v9'"):
        prepare(images, f"git+{repository.as_uri()}@v9")


def test_a_failed_build_leaves_nothing_and_shows_no_password(images, index):
    (images / "core/requirements.lock").write_text(
        f"core @ {index[0].replace('//', '//me:hunter2@')}/core-9-py3-none-any.whl"
    )
    with pytest.raises(BuildError, match="installing the packages failed") as raised:
        prepare(images)
    assert "hunter2" not in str(raised.value)
    assert not list((images.parent / "cache/environments").iterdir())


def test_a_cancelled_build_has_no_name_and_is_built_again(images):
    with runtime(images) as opened, pytest.raises(BuildError, match="interrupted"):
        opened.prepare(Needs(suite="mine", directory=images, image="core"), lambda _: opened.cancel())
    assert not any(path.is_symlink() for path in (images.parent / "cache/environments").iterdir())
    assert prepare(images).built


def test_clean_spares_what_is_in_use_recent_or_not_ours(images):
    def clean(before):
        return [each.name for each in old_environments(before) if each.remove()]

    with runtime(images) as opened:
        environment = opened.prepare(Needs(suite="mine", directory=images), lambda _: None)
        assert clean(math.inf) == []
    foreign = images.parent / "cache/environments/mine"
    foreign.mkdir()
    assert clean(1.0) == []
    assert clean(math.inf) == [environment.name]
    assert list(foreign.parent.iterdir()) == [foreign]


def test_without_an_engine_auto_takes_venv_and_docker_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    with open_runtime("auto", OPTIONS) as opened:
        assert opened.name == "venv"
    with pytest.raises(NoEngineError, match=r"absent\.sock; start one"), open_runtime("docker", OPTIONS):
        pass


def test_current_takes_no_overrides():
    settings = Settings(**{"with": "six", "runtime": "current"})
    with pytest.raises(UsageError, match="installs nothing"):
        runtime_for(settings, Hardware(accelerator="cpu"), "test")


def test_every_runtime_and_site_that_the_settings_can_name_is_registered():
    assert {"auto", *runtimes.RUNTIMES} == set(settings.RUNTIMES)
    assert {Settings().site, Settings(ray="auto").site, Settings(slurm=True).site} == set(SITES)
    assert all(callable(pkgutil.resolve_name(name)) for name in [*runtimes.RUNTIMES.values(), *SITES.values()])


def test_importing_the_package_loads_no_runtime():
    code = "import sys, trainmatrix.runtimes; sys.exit(bool({'docker', 'psutil', 'filelock'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_an_environment_from_the_cache_tells_the_same_of_its_overrides(images):
    old, new = (str(write_project(images.parent / name, "core", name)) for name in ("old", "new"))
    first, second = prepare(images, new, old), prepare(images, new, old)
    assert (first.built, second.built, value(second, "core")) == (True, False, "old")
    assert first.overrides == second.overrides
    assert (second.overrides.packages, second.overrides.displaced) == ({"core": old}, (new,))


def test_an_environment_gets_a_python_that_its_lock_has_wheels_for(images, monkeypatch):
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")

    def installed(version):
        return subprocess.run([find_uv_bin(), "python", "find", version], capture_output=True).returncode == 0

    others = [f"3.{minor}" for minor in range(11, 16) if minor != sys.version_info.minor]
    other = next(filter(installed, others), None)
    if other is None:
        pytest.skip("uv finds no second version of Python")
    write_image(images, "core", ["core"], None, f'[wheels.core]\npythons = ["3.9", "{other}"]')
    environment = prepare(images, f"core==3.0; python_version == '{other}'")
    assert subprocess.check_output([environment.python, "-V"], text=True).startswith(f"Python {other}.")
    assert value(environment, "core") == "3.0"
    assert list(environment.bin_folder.parent.glob(f"lib/*/*/__pycache__/core.cpython-{other.replace('.', '')}.pyc"))


# Like ninja, it gives its compiler a process group of its own.
SLOW_BACKEND = """
import os, pathlib, subprocess

def build_wheel(*_):
    compiler = subprocess.Popen(["sleep", "300"], process_group=0)
    pathlib.Path(os.environ["PIDS"] + ".new").write_text(f"{os.getppid()} {os.getpid()} {compiler.pid}")
    os.rename(os.environ["PIDS"] + ".new", os.environ["PIDS"])
    compiler.wait()
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_build_ends_with_trainmatrix(images, tmp_path, ending):
    (write_project(tmp_path / "slow", "slow", "") / "backend.py").write_text(SLOW_BACKEND)
    (suite := tmp_path / "s").mkdir()
    (suite / "suite.toml").write_text('requirements = ["../slow"]\n[matrix]\ndevices = 1')
    (suite / "test_it.py").write_text("def test_it(): pass")
    command = [sys.executable, "-m", "trainmatrix", "run", "--suites", "s", "--runtime", "venv", "--accelerator", "cpu"]
    pids = tmp_path / "pids"
    with subprocess.Popen(command, cwd=tmp_path, env={**os.environ, "PIDS": str(pids), "TMPDIR": str(tmp_path)}) as run:
        while not pids.exists():
            assert run.poll() is None
            time.sleep(0.05)
        build = [psutil.Process(int(pid)) for pid in pids.read_text().split()]
        assert build[0].name() == "uv"
        run.send_signal(ending)
    _, left = psutil.wait_procs(build, timeout=30)
    running = [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
    for process in running:
        process.kill()
    assert not running
