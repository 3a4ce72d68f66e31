"""What a suite's requirements and --with resolve to."""

import tarfile
import zipfile

import pytest

from support.packages import commit_all, serve_index, write_image, write_project, write_wheel
from trainmatrix.base.errors import BuildError, NotForThisPlatformError, UsageError
from trainmatrix.base.resources import IMAGES
from trainmatrix.planning.cuda import cuda_of_lock, cuda_release, driver_problem
from trainmatrix.stacks.images import image_names, load_image, name_of
from trainmatrix.stacks.locks import write_locks
from trainmatrix.stacks.needs import Needs, Overrides, RuntimeOptions
from trainmatrix.stacks.recipes import Recipes
from trainmatrix.stacks.requirements import Git, parse_requirement
from trainmatrix.stacks.targets import container_target, host_target
from trainmatrix.stacks.tools import Tools

X86, ARM = (container_target(machine, "3.12.3", machine, "2.39") for machine in ("x86_64", "aarch64"))


def recipe(images, *overrides, image="models", requirements=(), accelerator="cpu", target=None, **more):
    options = RuntimeOptions(run="test", accelerator=accelerator, **more)
    needs = Needs(suite="mine", directory=images.parent, image=image, requirements=requirements, overrides=overrides)
    recipes = Recipes(options, Tools(), images)
    return recipes.of_suite(needs, target or host_target(recipes.image_of(needs)), lambda _: None)


def moved(images, *overrides, **options):
    return set(recipe(images, *overrides, **options).lock) - set(load_image(images, "models").lock())


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["models==2.0"], set()),
        (["models==1.0"], {"models==1.0", "hub==0.5"}),
        (["models==0.1"], {"models==0.1", "hub==0.5", "core==1.0"}),
        (["models"], {"models==3.0"}),
        (["models==1.0", "Models==3.0"], {"models==3.0"}),
    ],
)
def test_an_override_moves_only_the_pins_that_it_must(images, overrides, expected):
    assert moved(images, *overrides) == expected


def test_an_override_keeps_the_extras_of_what_it_displaces(images):
    assert "addon==1.0" in recipe(images, "models==1.0").lock


def test_overrides_that_conflict_say_why(images):
    with pytest.raises(BuildError, match=r"(?s)No solution.*hub"):
        recipe(images, "models==1.0", "hub==2.0")


def test_an_override_displaces_a_suites_own_folder(images):
    write_project(images.parent / "mine", "hub", "local")
    wheel = write_wheel(images.parent, "hub", "1.5")
    (used,) = recipe(images, str(wheel), requirements=("./mine",)).sources
    assert used.path.endswith(wheel.name)


def test_a_suite_that_names_a_framework_gets_its_image(images):
    assert recipe(images, image=None).lock == ("tool==1.0",)
    assert recipe(images, image=None, requirements=("core",)).lock == load_image(images, "core").lock()
    assert recipe(images, image=None, requirements=("core", "addon")).parent.name == "core"
    assert recipe(images, image=None, requirements=("core==3.0",)).parent.name == "base"


def test_a_second_run_needs_no_index(images, monkeypatch):
    first = recipe(images, "models==1.0").lock
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(images.parent / "empty"))
    assert recipe(images, "models==1.0").lock == first


def test_on_cuda_the_gpu_build_takes_the_same_version(images, index, monkeypatch):
    monkeypatch.setenv("CORE_INDEX", index[0])
    made = recipe(images, image="core", accelerator="cuda")
    assert (made.lock[:2], made.parent.name) == (("core-gpu==2.0", "tool==1.0"), "base")
    assert "core-gpu==3.0" in recipe(images, "core==3.0", image="core", accelerator="cuda").lock


def test_a_lock_that_is_too_new_for_the_driver_is_refused(images):
    write_image(images, "new", ["x"], ["nvidia-cuda-runtime==13.2.86 ; sys_platform == 'linux'"])
    with pytest.raises(BuildError, match=r"needs NVIDIA driver 580 or newer, and this machine has 575\.57\.08"):
        recipe(images, image="new", accelerator="cuda", driver="575.57.08")
    assert recipe(images, image="new", accelerator="cuda", driver="580.65.06").name == "new"


def test_cuda_versions():
    assert (cuda_release("12.8"), cuda_release("12"), cuda_release("12.6.3")) == ("12.8.1", "12.9.1", "12.6.3")
    assert driver_problem("525.60.12", "12.8.1")
    assert not driver_problem("525.105.17", "12.8.1")
    with pytest.raises(UsageError, match=r"one of .*12\.8\.1"):
        cuda_release("11.1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("torch=2.4", "name==1.2.3"),
        ("./absent", "does not exist"),
        (".", "no pyproject.toml"),
        ("--index-url x", "not a requirement"),
        ("a\n--index-url x", "not a requirement"),
        ("https://me:hunter2@example.com/lib.git", r"git\+https://\*\*\*@example"),
    ],
)
def test_a_bad_requirement_says_what_is_wrong(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        parse_requirement(text, tmp_path)


def test_a_git_url_is_taken_apart(tmp_path):
    parsed = parse_requirement("lib[x] @ git+ssh://git@example.com/a/b.git@fix/it#subdirectory=py", tmp_path)
    assert parsed == Git(url="ssh://git@example.com/a/b.git", revision="fix/it", subdirectory="py", extras="[x]")


def test_a_mistyped_image_gets_a_suggestion(images):
    with pytest.raises(BuildError, match="Did you mean models"):
        recipe(images, image="model")


def test_locking_keeps_pins_until_asked_and_children_follow(images):
    write_locks(images, [], upgrade_all=False, upgrade=[])
    assert "core==2.0" in load_image(images, "models").lock()
    assert write_locks(images, [], upgrade_all=False, upgrade=["models"]) == ["models"]
    assert write_locks(images, ["core"], upgrade_all=True, upgrade=[]) == ["core", "models"]
    assert {"core==3.0", "models==3.0", "hub==1.0", "tool==1.0"} <= set(load_image(images, "models").lock())


@pytest.mark.parametrize("cuda", [None, "12.8.1"])
@pytest.mark.parametrize("name", image_names(IMAGES))
def test_a_built_in_lock_holds_its_requirements_shares_its_parents_pins_and_names_no_host(name, cuda):
    image = load_image(IMAGES, name)
    lock = image.lock(cuda)
    assert {*map(name_of, image.requirements)} <= {*map(name_of, lock)}
    assert not image.parent or {pin.split()[0] for pin in image.parent.lock(cuda)} <= {pin.split()[0] for pin in lock}
    assert all("==" in pin and "/" not in pin for pin in lock)
    assert bool(cuda_of_lock(lock)) == ("torch" in image.keep)


@pytest.mark.parametrize(
    ("cuda", "torch", "paddle"),
    [("12.6.3", "12.8", "cu126"), ("12.8.1", "12.8", "cu126"), ("12.9.1", "12.8", "cu129"), ("13.0.2", "13.", "cu130")],
)
def test_cuda_alone_chooses_every_built_in_stack(cuda, torch, paddle, monkeypatch):
    monkeypatch.delenv("TRAINMATRIX_PADDLE_INDEX", raising=False)
    for name in {*image_names(IMAGES)} - {"base", "paddle"}:
        assert cuda_of_lock(recipe(IMAGES, image=name, accelerator="cuda", cuda=cuda, target=X86).lock).startswith(
            torch
        )
    assert load_image(IMAGES, "paddle").cuda.index(cuda) == f"https://www.paddlepaddle.org.cn/packages/stable/{paddle}/"


def test_blackwell_cards_get_a_paddle_that_knows_them(monkeypatch):
    monkeypatch.delenv("TRAINMATRIX_PADDLE_INDEX", raising=False)
    variant = load_image(IMAGES, "paddle").cuda
    assert [variant.index("12.8.1", capability)[-6:] for capability in (9.0, 10.0)] == ["cu126/", "cu129/"]


def test_another_cuda_has_locks_of_its_own_which_overrides_start_from(images):
    write_image(images, "core", ["core"], None, 'keep = ["core"]\n[cuda_locks.12]\npins = ["core==1.0"]')
    write_locks(images, [], upgrade_all=False, upgrade=[])
    assert write_locks(images, [], upgrade_all=False, upgrade=[]) == []
    assert {"core==2.0", "models==2.0"} <= set(recipe(images).lock)
    assert {"core==1.0", "models==1.0", "tool==1.0"} <= set(recipe(images, cuda="12.8").lock)
    assert {"core==1.0", "tool==2.0"} <= set(recipe(images, "tool==2.0", cuda="12.9").lock)
    assert recipe(images, image=None, requirements=("core",), cuda="12.8").lock == (
        "core==1.0",
        "hub==0.5",
        "tool==1.0",
    )


def test_a_cuda_lock_whose_wheels_are_for_cpus_here_is_refused_on_gpus():
    with pytest.raises(BuildError, match=r"torch that is locked for CUDA 12\.8\.1 has no GPU build for linux-aarch64"):
        recipe(IMAGES, image="ray", accelerator="cuda", cuda="12.8", target=ARM)
    assert "torch==2.10.0" in recipe(IMAGES, image="ray", cuda="12.8", target=ARM).lock


def test_the_makers_index_is_the_default_and_each_has_its_own_environment(images, tmp_path, monkeypatch):
    for place in "cu126", "cu130", "mirror":
        write_wheel(
            tmp_path / "makers" / place / "core-pro", "core_pro", "2.0", *(["hub"] if place == "mirror" else [])
        )
    with serve_index(tmp_path / "makers") as (url, _):
        variant = '[cuda]\nreplace = { core = "core-pro" }\nindex_variable = "CORE_INDEX"\n[cuda.indexes]\n'
        variant += f'"12.6" = "{url}/cu126/"\n"13.0" = "{url}/cu130/"'
        write_image(images, "core", ["core"], None, f'keep = ["core"]\n{variant}')
        old, new = (recipe(images, image="core", accelerator="cuda", cuda=cuda) for cuda in ("12.8", None))
        assert "core-pro==2.0" in old.lock and "core-pro==2.0" in new.lock and old.lock != new.lock
        assert (old.network.variables["UV_INDEX"], new.network.variables["UV_INDEX"]) == (
            f"{url}/cu126/",
            f"{url}/cu130/",
        )
        monkeypatch.setenv("CORE_INDEX", f"{url}/mirror/")
        assert "hub==2.0" in recipe(images, image="core", accelerator="cuda").lock
        monkeypatch.setenv("CORE_INDEX", f"{url}/empty/")
        with pytest.raises(BuildError, match=r"core-pro was looked for at .*/empty/; CORE_INDEX names another"):
            recipe(images, image="core", accelerator="cuda")


@pytest.mark.parametrize(
    "asked", [{"image": "paddle"}, {"image": None, "requirements": ("paddlepaddle", "setuptools")}]
)
@pytest.mark.parametrize("accelerator", ["cpu", "cuda"])
def test_paddle_is_not_for_linux_on_arm(asked, accelerator):
    with pytest.raises(NotForThisPlatformError, match="paddlepaddle has no wheel for linux-aarch64"):
        recipe(IMAGES, target=ARM, accelerator=accelerator, **asked)


def test_an_image_whose_python_is_too_new_skips_only_the_suites_without_wheels():
    target = container_target("new", "3.14.2", "x86_64", "2.43")
    with pytest.raises(NotForThisPlatformError, match=r"no wheel for Python 3\.14.*--python"):
        recipe(IMAGES, image="paddle", target=target)
    assert recipe(IMAGES, image="ray", target=target).name == "ray"


def test_a_build_of_ones_own_lifts_the_limit_on_platforms(images):
    write_image(images, "core", ["core"], None, '[wheels.core]\nplatforms = ["linux-riscv64"]')
    for overrides in (), ("core==2.0",), ("hub==2.0",):
        with pytest.raises(NotForThisPlatformError):
            recipe(images, *overrides)
    assert recipe(images, str(write_wheel(images.parent, "core", "2.0"))).sources


@pytest.mark.parametrize("last", range(5))
def test_of_all_forms_of_one_package_the_last_wins(images, index, last):
    repository = write_project(images.parent / "repository", "hub", "git")
    commit_all(repository)
    forms = {
        "Hub==2.0": "hub==2.0",
        str(write_project(images.parent / "folder", "hub", "folder")): "sources/",
        str(write_wheel(images.parent, "hub", "1.5")): "hub-1.5-py3",
        f"{index[0]}/hub/hub-1.0-py3-none-any.whl": "hub-1.0-py3",
        f"git+{repository.as_uri()}": "sources/",
    }
    others = list(forms)
    winner = others.pop(last)
    made = recipe(images, *others, winner)
    assert (made.overrides.packages, made.overrides.displaced) == ({"hub": winner}, tuple(others))
    assert made.overrides.notes == tuple(
        f"--with names hub more than once: {winner} is used in place of {other}." for other in others
    )
    assert sum(forms[winner] in line for line in made.lock) == 1
    assert len(made.sources) == (last in (1, 2, 4))


def test_an_override_that_is_repeated_stays_in_effect(images):
    account = recipe(images, "hub==1.0", "hub==2.0", "hub==1.0").overrides
    assert (account.packages, account.displaced) == ({"hub": "hub==1.0"}, ("hub==2.0",))


@pytest.mark.parametrize(
    "text", ['core==3.0; python_version < "3"', "core==3.0;os_name=='nt'", "./mine ; sys_platform == 'win32'"]
)
def test_an_override_whose_marker_is_false_displaces_nothing(images, monkeypatch, text):
    monkeypatch.chdir(write_project(images.parent / "mine", "core", "local").parent)
    made = recipe(images, text)
    assert (made.lock, made.overrides.packages) == (load_image(images, "models").lock(), {})
    (note,) = made.overrides.notes
    assert note.startswith(f"--with {text} is not used, because its marker is false")
    after_another = recipe(images, "core==1.0", text, image="core")
    assert "core==1.0" in after_another.lock and not after_another.overrides.displaced


def test_a_marker_is_judged_for_the_image_and_not_for_this_machine(images):
    text = "core==3.0 ; platform_machine == 'aarch64' and python_version == '3.12'"
    assert moved(images, text, target=ARM) == {"core==3.0"}
    assert moved(images, text, target=X86) == set()


def test_the_pins_that_an_override_moves_are_named_also_from_the_cache(images):
    note = "--with also moved core from 2.0 to 1.0, hub from 1.0 to 0.5."
    expected = Overrides(packages={"models": "models==0.1"}, notes=(note,))
    assert [recipe(images, "models==0.1").overrides for _ in range(2)] == [expected, expected]
    assert recipe(images, "models==3.0").overrides.notes == ()
    assert recipe(images, "tool==2.0", requirements=("core==3.0",)).overrides.notes == ()


def test_a_name_that_is_also_a_folder_here_gets_a_note(images, monkeypatch):
    monkeypatch.chdir(write_project(images.parent / "hub", "hub", "local").parent)
    assert "give --with ./hub" in recipe(images, "hub").overrides.notes[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("freeze.txt", "a list of requirements is not read"),
        ("constraints", "neither a wheel nor a source archive"),
        ("pyproject.toml", "neither a wheel nor a source archive"),
        ("lib-1-py3-none-any.whl", "no package: File is not a zip file"),
        ("text.tar.gz", "no package: file could not be opened"),
        ("data.zip", "no package: it has no pyproject.toml"),
        ("data.tar.gz", "no package: it has no pyproject.toml"),
    ],
)
def test_a_file_that_is_no_package_is_a_usage_error(tmp_path, name, message):
    if name.startswith("data"):
        with (zipfile.ZipFile if name.endswith(".zip") else tarfile.open)(tmp_path / name, "w"):
            pass
    else:
        (tmp_path / name).write_text("six==1.16.0\n")
    for text in name, f"./{name}":
        with pytest.raises(UsageError, match=message):
            parse_requirement(text, tmp_path)


def test_a_source_archive_is_a_package(images):
    with tarfile.open(archive := images.parent / "hub-7.0.tar.gz", "w:gz") as tar:
        tar.add(write_project(images.parent / "project", "hub", "packed"), "hub-7.0")
    assert recipe(images, str(archive)).overrides.packages == {"hub": str(archive)}


def test_a_cuda_without_a_lock_of_its_own_gets_a_note():
    (note,) = recipe(IMAGES, image="torch", accelerator="cuda", cuda="11.8.0", target=X86).overrides.notes
    assert note.startswith("The packages bring CUDA 13.") and note.endswith("although --cuda is 11.8.0.")
    assert not recipe(IMAGES, image="torch", accelerator="cuda", cuda="12.9", target=X86).overrides.notes
