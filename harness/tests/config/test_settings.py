import os
from pathlib import Path

import pytest
import typer

from trainmatrix.base.errors import UsageError
from trainmatrix.cli.app import app
from trainmatrix.config.settings import OPTIONS, WITHOUT_VARIABLE, Settings, load_settings


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("TRAINMATRIX_")]:
        monkeypatch.delenv(name)


def test_flags_win_over_variables_and_variables_over_the_file(monkeypatch):
    Path("trainmatrix.toml").write_text("jobs = 1\nseed = 1\nretries = 1\nstrict = true\n[env]\nA = 1\nB = 1\nC = 1")
    for name, value in {"JOBS": "2", "SEED": "2", "RETRIES": "", "ENV": "A=2 'B=2 2'"}.items():
        monkeypatch.setenv(f"TRAINMATRIX_{name}", value)
    settings = load_settings({"seed": 0, "strict": False, "jobs": None, "env": ["A=3=3"], "patterns": []})
    assert settings == Settings(seed=0, jobs=2, retries=1, env={"A": "3=3", "B": "2 2", "C": "1"})


def test_pyproject_counts_only_without_a_file_of_our_own():
    Path("pyproject.toml").write_text("[tool.trainmatrix]\nwith = 'torch==2'\nbase-image = 'x'")
    assert load_settings() == Settings(**{"with": "torch==2"}, base_image="x")
    Path("trainmatrix.toml").write_bytes('Runtime = "VENV"\r\nJobs = "3"\r\nSuites = "a b"\r\n'.encode("utf-8-sig"))
    assert load_settings() == Settings(runtime="venv", jobs=3, suites=(Path("a b"),))


def test_a_variable_lists_folders_unless_its_colon_is_part_of_one(monkeypatch):
    monkeypatch.setenv("TRAINMATRIX_SUITES", "a:b")
    assert load_settings().suites == (Path("a"), Path("b"))
    Path("a:b").mkdir()
    assert load_settings().suites == (Path("a:b"),)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"jobs": 0}, "--jobs must be a whole number"),
        ({"timeout": -1.0}, "--timeout must be a number above 0"),
        ({"shard": "0/2"}, "--shard must be K/N"),
        ({"shard": "3/2"}, "--shard must be K/N"),
        ({"runtime": "dokcer"}, "Did you mean docker"),
        ({"env": ["hunter2"]}, "its value number 1 has no '='"),
        ({"env": ["=1"]}, "cannot name a variable"),
        ({"cuda": "latest"}, "--cuda must be a version"),
        ({"keyword": "a and ("}, "-k is not an expression"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(UsageError, match=message):
        load_settings(flags)


def test_a_bad_variable_or_key_is_named(monkeypatch):
    monkeypatch.setenv("TRAINMATRIX_QUICK", "maybe")
    with pytest.raises(UsageError, match="TRAINMATRIX_QUICK must be true or false"):
        load_settings()
    Path("trainmatrix.toml").write_text("retrys = 1")
    with pytest.raises(UsageError, match=r"trainmatrix.toml: unknown key retrys. Did you mean retries\?"):
        load_settings()


def test_every_setting_has_a_variable_a_key_and_a_flag_of_run(monkeypatch):
    given = dict.fromkeys(["quick", "isolate", "strict", "thorough", "slurm"], "yes") | {
        "runtime": "venv",
        "accelerator": "cpu",
    }
    given |= {"shard": "1/2", "env": "A=1", "versions": "torch=7"}
    values = {key: given.get(key, "7") for key, _ in OPTIONS.values() if key != "stack"}
    Path("trainmatrix.toml").write_text("".join(f"{key} = '{value}'\n" for key, value in values.items()) + "[stack.a]")
    from_file = load_settings()
    assert [name for name in OPTIONS if getattr(from_file, name) == getattr(Settings(), name)] == []
    assert load_settings(inherited=from_file.model_dump(mode="json", by_alias=True)) == from_file
    Path("trainmatrix.toml").unlink()
    for key, value in values.items():
        monkeypatch.setenv(f"TRAINMATRIX_{key.upper()}", value)
    assert load_settings() == from_file.replace(**{key: getattr(Settings(), key) for key in WITHOUT_VARIABLE})
    assert set(OPTIONS) - {"stack"} <= {
        parameter.name for parameter in typer.main.get_command(app).commands["run"].params
    }


def test_a_variable_in_small_letters_is_not_ours(monkeypatch):
    monkeypatch.setenv("trainmatrix_quick", "1")
    assert not load_settings().quick


def test_a_stack_keeps_its_own_source_and_no_flag_is_ignored():
    def sources(**flags):
        return [(one.name, one.image, one.python, one.requirements) for one in load_settings(flags).stacks]

    Path("trainmatrix.toml").write_text('[stack.a]\nimage = "x"\n[stack.b]\nrequirements = "f"')
    assert sources(python="3.12") == [("a", "x", None, None), ("b", None, "3.12", Path("f"))]
    assert sources(image="y") == [("", "y", None, None)]
    Path("trainmatrix.toml").write_text('image = "x"\n[stack.a]\n[stack.b]\npython = "/bin/p"')
    assert sources() == [("a", "x", None, None), ("b", None, "/bin/p", None)]
    assert sources(requirements="f")[0] == ("a", None, None, Path("f"))


def test_stacks_come_from_tables_or_from_versions():
    Path("trainmatrix.toml").write_text('with = "a==1"\n[stack.old]\n[stack.new]\nwith = "a==2"\nenv.B = 1')
    stacks = [(one.name, one.overrides, one.env) for one in load_settings().stacks]
    assert stacks == [("old", ("a==1",), {}), ("new", ("a==1", "a==2"), {"B": "1"})]
    stacks = [(one.name, one.overrides[-1]) for one in load_settings({"versions": "b=1.0+cpu,latest"}).stacks]
    assert stacks == [("b-1.0-cpu", "b==1.0+cpu"), ("b-latest", "b")]
    Path("trainmatrix.toml").write_text("[stack.old]\nwiht = 1")
    with pytest.raises(UsageError, match=r"stack\.old\.wiht is no key of a stack. Did you mean with"):
        load_settings()
