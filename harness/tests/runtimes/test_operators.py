"""Compiled operators outlive a run, and reach no other stack. A file stands in for the operator."""

import math
import os
import sys
import time
from dataclasses import replace

import pytest

from support.runs import CONTAINER_RUNTIMES, Project, matrix
from trainmatrix.planning.hardware import Gpu
from trainmatrix.runtimes import operators
from trainmatrix.runtimes.containers.engine import connect
from trainmatrix.runtimes.containers.podman import Podman
from trainmatrix.stacks.cache import cache_root
from trainmatrix.stacks.needs import RuntimeOptions
from trainmatrix.workflows import clean
from trainmatrix_kit.worker.operator_locks import remove_abandoned_locks

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="a lock's owner is found through /proc")

# It takes its lock as torch's FileBaton does, and fails where that would wait.
BUILDS = """
import os, pathlib, signal

def build(killed=False):
    folders = [pathlib.Path(os.environ[name], "op") for name in ("TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR")]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    mounts = pathlib.Path("/proc/self/mountinfo")
    print(folders[0], *[line for line in mounts.read_text().splitlines() if " /trainmatrix-operators " in line])
    os.open(folders[0] / "lock", os.O_CREAT | os.O_EXCL)
    if killed:
        os.kill(os.getpid(), signal.SIGKILL)
    found = [(folder / "op.so").exists() for folder in folders]
    for folder in folders:
        (folder / "op.so").touch()
    os.remove(folders[0] / "lock")
    return found

def test_is_killed():
    build(killed=True)

def test_compiles():
    assert build() == [False, False]

def test_finds():
    assert build() == [True, True]
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINMATRIX_CACHE", str(tmp_path / "cache"))


def passes(project, check, *words):
    done = project.run("-k", check, *words)
    assert done.returncode == 0, done.stdout
    return True


def stores(runtime):
    if runtime == "docker":
        return clean.old_operator_volumes(connect(), math.inf)
    if runtime == "podman":
        return clean.old_podman_operator_volumes(Podman(), math.inf)
    return clean.old_operator_folders(math.inf)


@on_linux
@pytest.mark.parametrize("runtime", ["current", "venv", *CONTAINER_RUNTIMES])
def test_an_operator_is_kept_until_clean_removes_it(tmp_path, runtime):
    with Project(tmp_path, runtime) as project:
        project.suite("s", matrix("plain"), BUILDS)
        # A variable that changes builds gives the test a store of its own.
        own = ("--env", f"CPATH=/{project.mark}")
        assert passes(project, "compiles", *own)
        log = (project.results / "latest/cells/s/plain/fp32/1/rank-0.log").read_text()
        (name,) = set(operators.STORE_NAME.findall(log))
        try:
            assert passes(project, "finds", *own)
            on_the_host = (cache_root() / operators.FOLDER).glob(f"{name}/**/*")
            assert {path.lstat().st_uid for path in on_the_host} <= {os.getuid()}
        finally:
            removed = [store.remove() for store in stores(runtime) if store.name == name]
        assert removed == [True]
        assert name not in {store.name for store in stores(runtime)}


@on_linux
def test_the_lock_of_a_killed_build_holds_up_neither_the_next_ranks_nor_the_next_run(tmp_path, cache):
    with Project(tmp_path) as project:
        project.suite("s", matrix("plain"), BUILDS)
        project.run()
        assert [check["outcome"] for check in project.cells()["s/plain/fp32/1"]["checks"]][1:] == ["passed", "passed"]
        (folder,) = cache_root().glob("operators/*/torch/op")
        (folder / "lock").touch(0o755)
        # An import may compile too. The library that the killed build left is not to be trusted.
        on_import = "import test_it; assert test_it.build() == [False, True]"
        project.suite("s", f'preload = "compiling"\n{matrix("plain")}', BUILDS, compiling=on_import)
        assert passes(project, "finds")


@on_linux
def test_a_lock_stays_if_its_builder_lives_or_the_kernel_would_free_it(tmp_path):
    for name, mode in ("killed", 0o755), ("building", 0o755), ("advisory", 0o644):
        (tmp_path / name).mkdir()
        (tmp_path / name / "lock").touch(mode)
    with (tmp_path / "building/lock").open():
        remove_abandoned_locks(str(tmp_path))
    assert {lock.parent.name for lock in tmp_path.glob("*/lock")} == {"building", "advisory"}


@on_linux
def test_another_compiler_gets_no_operator_of_the_one_before(tmp_path, cache):
    with Project(tmp_path) as project:
        project.suite("s", matrix("plain"), BUILDS)
        (compiler := tmp_path / "g++").touch(0o755)
        project.env["CXX"] = str(compiler)
        assert passes(project, "compiles")
        compiler.write_text("upgraded")
        assert passes(project, "compiles")


@on_linux
@pytest.mark.docker
def test_a_container_gets_no_operator_that_was_compiled_from_other_sources(tmp_path):
    with Project(tmp_path, "docker") as project:
        source, names = project.suite("s", matrix("plain"), BUILDS) / "op.cpp", set()
        try:
            for text in ("one", "two"):
                source.write_text(text)
                os.utime(source, (1, 1))
                assert passes(project, "compiles")
                log = (project.results / "latest/cells/s/plain/fp32/1/rank-0.log").read_text()
                names.update(operators.STORE_NAME.findall(log))
        finally:
            removed = [store.remove() for store in stores("docker") if store.name in names]
        assert removed == [True, True]


def test_only_clean_all_removes_a_store_that_another_cache_made(cache):
    operators.store_folder(f"trainmatrix-operators-{'0' * 16}-1")
    assert [len([*clean.old_operator_folders(before)]) for before in (time.time(), math.inf)] == [0, 1]


@on_linux
def test_the_users_own_folders_win_and_clean_removes_only_ours(tmp_path, cache):
    with Project(tmp_path) as project:
        project.suite("s", matrix("plain"), BUILDS)
        project.env["TORCH_EXTENSIONS_DIR"] = str(tmp_path / "mine/torch")
        assert passes(project, "compiles", "--env", f"TRITON_CACHE_DIR={tmp_path}/mine/triton")
        # With no engine in reach, `clean` finds only what the test made.
        project.env |= {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock", "PATH": str(tmp_path)}
        assert "compiled operators" not in project.command("clean").stdout
        assert "removed compiled operators trainmatrix-operators-" in project.command("clean", "--all").stdout
    assert len([*tmp_path.glob("mine/*/op/op.so")]) == 2
    assert not [*cache_root().glob("operators/trainmatrix-*")]


def test_the_environment_the_driver_and_the_cards_each_have_their_own_operators():
    card = Gpu(index=0, uuid="GPU-a", name="A100", capability=8.0, memory_mib=1)
    options = RuntimeOptions(run="a", accelerator="cuda", driver="580.1", gpus=(card,))
    others = [replace(options, driver="590.1"), replace(options, gpus=(replace(card, capability=9.0),))]
    found = {operators.identity(each, image) for each in (options, *others) for image in ("one", "two")}
    assert len(found) == 6
    assert operators.identity(replace(options, run="b", gpus=(replace(card, uuid="GPU-b"),)), "one") in found


def test_a_store_in_use_is_neither_shared_nor_cleaned(cache):
    with operators.claim_store("image", {}) as first, operators.claim_store("image", {}) as second:
        operators.store_folder(first)
        assert first != second
        assert [*clean.old_operator_folders(math.inf)] == []
    with operators.claim_store("image", {}) as again:
        assert again == first
