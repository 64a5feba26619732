"""Builds the shipped Dockerfile with no registry and no Docker.

The cluster's namespaces have no way out to package mirrors. So the tests ask for the image through
a file in the sandbox, and the process outside builds it while other tests run.
"""

import ast
import contextlib
import functools
import hashlib
import os
import ssl
import sys
import threading
import traceback
from pathlib import Path

import yaml

from tests.e2e.harness.isolation import run_without_traces
from tests.e2e.harness.processes import POLL_SECONDS, CommandError, python_calling, run, wait_until
from tests.e2e.harness.programs import CACHE, CHART, REPOSITORY, cache_lock, cached, debian_mirror

BUILD_INPUTS = ("Dockerfile", ".dockerignore", "setup.cfg", "pyproject.toml", "device_plugin/**/*")
BUILD_SECONDS = 600  # A first build downloads Debian, on a machine that is busy with the tests.
IMAGES_KEPT = 3


def name():
    """Return the image that the chart runs by default."""
    version = yaml.safe_load((CHART / "Chart.yaml").read_bytes())["appVersion"]
    return f"numa-device-plugin:{version}"


def request():
    """Ask for the build to start. Called inside the namespaces."""
    Path(os.environ["E2E_SANDBOX"], "image.wanted").touch()


def wait_for_archive():
    """Return the built image as an archive. Called inside the namespaces."""
    request()
    folder = Path(os.environ["E2E_SANDBOX"])
    wait_until((folder / "image.done").exists, "the image", BUILD_SECONDS)
    if (folder / "image.error").exists():
        raise CommandError((folder / "image.error").read_text())
    return folder / "image.tar"


@contextlib.contextmanager
def built_on_request(sandbox, environment):
    """Answer `request` from outside the namespaces, for as long as the block runs."""
    over = threading.Event()

    def serve():
        while not (sandbox.folder / "image.wanted").exists():
            if over.wait(POLL_SECONDS):
                return
        with contextlib.suppress(FileNotFoundError):  # The run may end before the build does.
            try:
                (sandbox.folder / "image.tar").symlink_to(_cached_archive(sandbox, environment))
            except Exception:
                (sandbox.folder / "image.error").write_text(traceback.format_exc())
            (sandbox.folder / "image.done").touch()

    threading.Thread(target=serve, daemon=True).start()
    try:
        yield
    finally:
        over.set()


@functools.cache  # One build serves every version, even if the source is edited during the run.
def _source_digest():
    digest = hashlib.sha256(name().encode())
    for file in sorted(file for pattern in BUILD_INPUTS for file in REPOSITORY.glob(pattern)):
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(bytes(file.relative_to(REPOSITORY)) + b"\0" + file.read_bytes())
    return digest.hexdigest()[:16]


def _cached_archive(sandbox, environment):
    archive = CACHE / f"image-{_source_digest()}.tar"
    with cache_lock("image"):
        if not archive.exists():
            _build(sandbox, environment, CACHE / "image.partial").rename(archive)
        archive.touch()
        for old in sorted(CACHE.glob("image-*.tar"), key=os.path.getmtime)[:-IMAGES_KEPT]:
            old.unlink()
    return archive


def _build(sandbox, environment, archive):
    def make_base(folder):
        folder.mkdir()
        slim = [f"--dpkgopt=path-exclude=/usr/share/{part}/*" for part in ("doc", "man", "locale")]
        options = ("--variant=minbase", "--mode=root", "--skip=output/dev", *slim)
        command = ("mmdebstrap", *options, "bookworm", folder / "root.tar", debian_mirror())
        run(*sandbox.wrap(*command), env=environment)

    def buildah(*arguments):
        store = (f"--root={sandbox.folder}/store", f"--runroot={sandbox.folder}/run")
        command = ("buildah", *store, "--storage-driver=overlay", *arguments)
        traceless = python_calling(run_without_traces, sandbox.folder, *command)
        run(*sandbox.wrap(*traceless), env=environment, cwd=REPOSITORY)

    environment = environment | {"TMPDIR": str(sandbox.folder), "BUILDAH_ISOLATION": "chroot"}
    base = cached("base-image", make_base) / "root.tar"
    policy_file = sandbox.folder / "policy.json"
    policy_file.write_text('{"default": [{"type": "insecureAcceptAnything"}]}')  # All is local.
    policy = f"--signature-policy={policy_file}"
    buildah("from", policy, "--name=base", "scratch")
    buildah("add", "base", base, "/")
    buildah("commit", policy, "--rm", "base", "localhost/base")
    archive.unlink(missing_ok=True)
    buildah(
        *("build", policy, "--pull-never", "--build-arg=BASE=localhost/base"),
        *_pip_secrets(sandbox.folder),
        *(f"--tag=docker-archive:{archive}:{name()}", REPOSITORY),
    )
    return archive


def _pip_secrets(folder):
    """Return flags that lend the build the caller's package index, and leave it in no layer."""
    settings = {}
    listing = run(sys.executable, "-m", "pip", "config", "list", check=False).stdout.splitlines()
    for line in sorted(listing, key=lambda line: line.startswith(":env:")):  # Variables win.
        key, value = line.split("=", 1)
        settings[key.rpartition(".")[2]] = ast.literal_eval(value)
    lines = ["[global]"]
    lines += [f"{key} = {settings[key]}" for key in ("proxy", "trusted-host") if key in settings]
    for key in ("index-url", "extra-index-url"):
        # An index in a folder of this machine does not exist inside the build.
        if remote := [url for url in settings.get(key, "").split() if url.startswith("http")]:
            lines.append(f"{key} = {' '.join(remote)}")
    secrets = [f"--secret=id=pip.conf,src={folder}/pip.conf"]
    if authorities := settings.get("cert") or ssl.get_default_verify_paths().cafile:
        lines.append("cert = /run/secrets/ca.crt")
        secrets.append(f"--secret=id=ca.crt,src={authorities}")
    (folder / "pip.conf").write_text("\n".join(lines) + "\n")
    return secrets
