"""What the images' data says of wheels, checked against the real index and a real engine."""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import closing

import pytest
from uv import find_uv_bin

from support.packages import write_image
from trainmatrix.base.errors import NotForThisPlatformError
from trainmatrix.base.resources import IMAGES
from trainmatrix.runtimes.containers.engine import connect
from trainmatrix.runtimes.containers.engines import DockerRuntime
from trainmatrix.stacks.images import image_names, load_image
from trainmatrix.stacks.needs import Needs, RuntimeOptions

# uv's name for each platform. torch's wheels for macOS need version 14.
PLATFORMS = {
    "linux-x86_64": "x86_64-manylinux_2_36",
    "linux-aarch64": "aarch64-manylinux_2_36",
    "darwin-arm64": "aarch64-apple-darwin",
    "darwin-x86_64": "x86_64-apple-darwin",
}
# Published only as source, which builds anywhere.
SOURCE_ONLY = ("deepspeed==",)


def has_wheels(pins, python, platform):
    command = [find_uv_bin(), "pip", "compile", "-", "--quiet", "--no-deps", "--only-binary", ":all:"]
    command += ["--python", sys.executable, "--python-version", python, "--python-platform", PLATFORMS[platform]]
    wanted = "\n".join(pin for pin in pins if not pin.startswith(SOURCE_ONLY))
    done = subprocess.run(command, input=wanted, capture_output=True, text=True, check=False)
    return done.returncode == 0, done.stderr


@pytest.mark.frameworks
@pytest.mark.parametrize("name", image_names(IMAGES))
def test_a_lock_has_wheels_exactly_where_its_image_says(name, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")
    image = load_image(IMAGES, name)
    pythons = sorted(image.pythons())
    platforms = set(PLATFORMS).intersection(*(each.platforms for each in image.wheels.values() if each.platforms))
    too_new = f"3.{int(pythons[-1].split('.')[1]) + 1}"
    places = [(python, platform) for python in (pythons[0], pythons[-1]) for platform in PLATFORMS]
    for cuda in None, *image.cuda_locks:
        for python, platform in [*places, (too_new, "linux-x86_64")]:
            found, why = has_wheels(image.lock(cuda), python, platform)
            assert found == (python in pythons and platform in platforms), (cuda, python, platform, why)


@pytest.mark.docker
def test_an_image_is_built_from_the_lock_of_its_cuda_and_not_at_all_without_wheels(engine, tmp_path):
    images = shutil.copytree(IMAGES, tmp_path / "images")
    base = load_image(images, "base").lock()
    write_image(images, "dated", ["six"], [*base, "six==1.17.0"], '[cuda_locks.12]\npins = ["six==1.16.0"]')
    (images / "dated/requirements-cu12.lock").write_text("\n".join([*base, "six==1.16.0"]))
    write_image(images, "foreign", ["six"], [*base, "six==1.17.0"], '[wheels.six]\nplatforms = ["darwin-arm64"]')
    options = RuntimeOptions(
        run=uuid.uuid4().hex,
        accelerator="cpu",
        cuda="12.8",
        base_image=os.environ.get("TRAINMATRIX_BASE_IMAGE"),
    )
    overrides = ("six==1.15.0; sys_platform == 'darwin'",)
    with closing(DockerRuntime(connect(), options, images)) as runtime:
        with pytest.raises(NotForThisPlatformError, match="six has no wheel for linux-"):
            runtime.prepare(Needs(suite="mine", directory=tmp_path, image="foreign"), lambda _: None)
        environment = runtime.prepare(
            Needs(suite="mine", directory=tmp_path, image="dated", overrides=overrides), lambda _: None
        )
    try:
        command = ["docker", "run", "--rm", "--network=none", environment.name, "python", "-c"]
        assert subprocess.check_output([*command, "import six; print(six.__version__)"], text=True) == "1.16.0\n"
        assert "its marker is false" in environment.overrides.notes[0]
    finally:
        engine.api.remove_image(environment.name)
