"""Tiny Python packages, and an index of them on loopback, so that tests of resolution need no real releases."""

import contextlib
import functools
import http.server
import subprocess
import threading
import zipfile

# A build backend with no requirements of its own, which like setuptools leaves files in the source folder.
_BACKEND = """
import pathlib, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    pathlib.Path("built-here.txt").touch()
    name, version = pathlib.Path("identity.txt").read_text().split()
    file, info = f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(f"{folder}/{file}", "w") as wheel:
        wheel.write(f"{name}.py")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\\nName: {name}\\nVersion: {version}\\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr(f"{info}/RECORD", "")
    return file
"""


def write_wheel(folder, name, version, *requires):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    fields = [f"Name: {name}", f"Version: {version}", "Provides-Extra: more"]
    fields += [f"Requires-Dist: {each}" for each in requires]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", f"VALUE = {version!r}\n")
        wheel.writestr(f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", *fields, ""]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def write_project(folder, name, value, version="7.0"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (folder / "backend.py").write_text(_BACKEND)
    (folder / "identity.txt").write_text(f"{name} {version}")
    (folder / f"{name}.py").write_text(f"VALUE = {value!r}\n")
    return folder


def commit_all(folder, tag=None):
    git = functools.partial(subprocess.run, cwd=folder, check=True, capture_output=True)
    git(["git", "init"])
    git(["git", "add", "."])
    git(["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "change"])
    if tag:
        git(["git", "tag", tag])


@contextlib.contextmanager
def serve_index(folder):
    """A folder for each package, with its wheels. Yields the URL, and the Authorization headers that were seen."""
    seen = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            seen.append(self.headers.get("Authorization"))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


def write_image(root, name, requirements, lock=None, settings=""):
    (root / name).mkdir(parents=True, exist_ok=True)
    (root / name / "requirements.in").write_text("\n".join(requirements))
    (root / name / "image.toml").write_text(settings)
    if lock is not None:
        (root / name / "requirements.lock").write_text("\n".join(lock))
