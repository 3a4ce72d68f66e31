"""Runs the check that settings.json describes, with this Python's packages. It needs pytest and NumPy.

Exits with 1 if the check fails, with 0 if it passes, and with 2 if it did not run. `--logs` shows each rank's output.
"""

import base64
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent


def messages(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Starts the ranks through the copy of the kit in this folder, as the run that found the failure did."""
    run = settings["run"]
    if missing := [name for name in settings["secrets"] if name not in os.environ]:
        print(f"These variables were secret, and are not set here: {', '.join(missing)}")
    if run["accelerator"] == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        run["gpus"] = (visible.split(",") if visible else [*map(str, range(1024))])[: run["cell"]["devices"]]
    env = {**os.environ, **settings["env"], "PYTHONDONTWRITEBYTECODE": "1"}
    for name, first in (("PYTHONPATH", str(HERE / "kit")), ("PATH", os.path.dirname(sys.executable))):
        env[name] = os.pathsep.join(filter(None, [first, env.get(name)]))
    command = [sys.executable, "-m", "trainmatrix_kit.worker"]
    with subprocess.Popen(
        command, cwd=HERE / "suite", env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as worker:
        assert worker.stdin and worker.stdout
        os.write(worker.stdin.fileno(), f"{json.dumps(settings['start'])}\n{json.dumps(run)}\n".encode())
        for line in worker.stdout:
            message = json.loads(line) if line.startswith(b'{"kind"') else {"kind": "other"}
            yield message
            if message["kind"] == "done":
                worker.stdin.close()


def show_check(check: dict[str, Any]) -> str:
    reports = check["reports"]
    wrong = [report for report in reports if report["outcome"] in ("failed", "error")]
    outcome: str = "failed" if wrong else reports[0]["outcome"]
    print(f"{outcome.upper()} {check['name']} {check.get('part', '')}".rstrip())
    shown = (wrong or reports)[0]
    if shown["message"]:
        print(f"  rank {shown['rank']}: " + shown["message"].replace("\n", "\n  "))
    return outcome


def show_cases(junit: bytes) -> Iterator[str]:
    """The outcomes in the JUnit file of a suite's own command."""
    try:
        cases = list(ElementTree.fromstring(junit).iter("testcase"))
    except ElementTree.ParseError as error:
        print(f"FAILED to read the command's JUnit file: {error}")
        yield "failed"
        return
    for case in cases:
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        print(f"{outcome.upper()} {case.get('name')}")
        yield outcome


def main() -> int:
    settings = json.loads((HERE / "settings.json").read_text("utf-8"))
    if missing := [name for name in ("pytest", "numpy") if not importlib.util.find_spec(name)]:
        print(f"NOT RUN: this Python lacks {' and '.join(missing)}. Run: pip install -r requirements.txt")
        return 2
    outcomes, logs, done = set(), [], None
    for message in messages(settings):
        if message["kind"] == "ready":
            for name, version in settings["imported"].items():
                if (here := message["packages"].get(name)) != version:
                    print(f"{name} is {here or 'absent'} here, and was {version}")
        elif message["kind"] == "check" and message.get("stage", "ended") == "ended":
            outcomes.add(show_check(message))
        elif message["kind"] == "file" and message["name"].endswith(".log"):
            logs.append(f"--- {message['name']}\n{base64.b64decode(message['base64']).decode(errors='replace')}")
        elif message["kind"] == "file" and settings["run"]["command"] and settings["verdict"] == "junit":
            outcomes.update(show_cases(base64.b64decode(message["base64"])))
        elif message["kind"] == "done":
            done = message
    stopped = done is not None and done["status"] in ("crashed", "timed-out")
    if "--logs" in sys.argv or stopped or settings["run"]["command"]:
        print("\n".join(logs))
    if done and done["reason"]:
        print(f"{done['status']}: {done['reason']}", *done["stacks"].values(), sep="\n")
    if stopped or "failed" in outcomes or (done and any(done["exit_codes"])):
        print("FAILED")
        return 1
    if done and ("passed" in outcomes or (done["exit_codes"] and settings["verdict"] == "exit-code")):
        print("PASSED")
        return 0
    print("NOT RUN")
    return 2


if __name__ == "__main__":
    sys.exit(main())
