"""Builds the images and runs them on the host's network: with Docker, or without an engine with Buildah."""

import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

import psutil

from tests.cluster.compose import ROOT
from tests.support.programs import find_program

IMAGE_UID = 1000


@contextmanager
def container_engine(scratch):
    """The images stay afterwards, as the cache of the next build."""
    has_docker = (
        shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0
    )
    with ExitStack() as cleanup:
        yield Docker(cleanup) if has_docker else Buildah(cleanup, scratch)


def _image(target):
    return f"localhost/normlab-test-{target}"


def _build(program, target, arguments):
    options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    subprocess.run([*program, f"--target={target}", f"--tag={_image(target)}", *options, ROOT], check=True)


def _run_options(target, environment, volume):
    variables = (f"--env={name}={value}" for name, value in environment.items())
    return ["--network=host", f"--hostname={target}", f"--volume={volume}:/files", *variables]


def _output(*command):
    return subprocess.check_output(command, text=True).strip()


class Docker:
    def __init__(self, cleanup):
        self._cleanup = cleanup

    def build(self, target, arguments):
        _build(["docker", "build"], target, arguments)

    def new_volume(self):
        name = _output("docker", "volume", "create")
        self._cleanup.callback(_output, "docker", "volume", "rm", name)
        return name

    def command(self, target, program, environment, volume, user=None):
        """What runs `program`, or else the image's entry point if its first word is None."""
        entry_point, *arguments = program
        options = [f"--entrypoint={entry_point}"] * bool(entry_point) + [f"--user={user}"] * bool(user)
        options += _run_options(target, environment, volume)
        return ["docker", "run", "--rm", "--init", "--interactive", *options, _image(target), *arguments]

    def terminate(self, process):
        process.terminate()


class Buildah:
    """It runs containers in a chroot, which takes root."""

    def __init__(self, cleanup, scratch):
        find_program("buildah", package="buildah")
        assert os.geteuid() == 0, "No Docker engine answers, and Buildah needs root for this."
        self._cleanup, self._scratch = cleanup, scratch
        self._containers = {}

    def build(self, target, arguments):
        _build(["buildah", "build", "--layers", "--isolation=chroot"], target, arguments)
        self._containers[target] = _output("buildah", "from", "--pull-never", _image(target))
        self._cleanup.callback(_output, "buildah", "rm", self._containers[target])

    def new_volume(self):
        folder = self._scratch / uuid.uuid4().hex
        folder.mkdir()
        os.chown(folder, IMAGE_UID, IMAGE_UID)  # Docker gives a new volume the owner of the image's folder.
        return folder

    def command(self, target, program, environment, volume, user=None):
        entry_point, *arguments = program
        container = self._containers[target]
        configured = "{{index .OCIv1.Config.Entrypoint 0}}"
        entry_point = entry_point or _output("buildah", "inspect", "--format", configured, container)
        options = [f"--user={user}"] * bool(user) + _run_options(target, environment, volume)
        return ["buildah", "run", "--isolation=chroot", *options, container, "--", entry_point, *arguments]

    def terminate(self, process):
        """Buildah itself would kill the program, with no time to save its runs."""
        family = psutil.Process(process.pid).children(recursive=True)
        next(member for member in family if not member.cmdline()[0].startswith("buildah")).terminate()
