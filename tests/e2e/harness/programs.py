"""Unpacks the programs that the tests run into a cache. Nothing is installed system-wide."""

import contextlib
import fcntl
import os
import platform
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.e2e.harness.processes import run

REPOSITORY = Path(__file__).resolve().parents[3]
MANIFESTS = REPOSITORY / "manifests"
CHART = MANIFESTS / "chart"

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "numa-device-plugin"
MULTIARCH = sysconfig.get_config_var("MULTIARCH")  # Its first call is not safe among threads.
DEBIAN = CACHE / "debian"
KUBERNETES_VERSIONS = ("1.29.4", "1.30.3", "1.31.4", "1.32.3", "1.33.4", "1.34.3")
HELM_VERSION = "4.2.0"

# Debian 12's containerd has neither CDI nor NRI. Debian 13's has both, and runs on Debian 12.
FROM_DEBIAN_13 = ("containerd", "etcd-server", "promtool")
STANDALONE = ("runc", "busybox-static", "containernetworking-plugins")
WITH_MISSING_LIBRARIES = ("buildah", "mmdebstrap", "iproute2", "openssl")


def serves_dra(version):
    """Tell whether this Kubernetes serves `resource.k8s.io/v1`."""
    return int(version.split(".")[1]) >= 34


@contextlib.contextmanager
def cache_lock(name):
    """Keep other runs on this machine away from one entry of the cache."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name, fill):
    """Return a folder of the cache, after calling `fill(folder)` unless a run has done so."""
    folder = CACHE / name
    with cache_lock(name):
        if not (folder / "complete").exists():
            print(f"Installing {name} into {CACHE}", file=sys.stderr, flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            (folder / "complete").touch()
    return folder


def debian_mirror():
    """Return the mirror that this machine's apt uses for its own release."""
    release = platform.freedesktop_os_release()
    if release["ID"] != "debian":
        raise SystemExit(f"The end-to-end tests need Debian 12 or later, not {release['NAME']}.")
    query = ("--no-release-info", "--format=$(REPO_URI)", f"Release: {release['VERSION_CODENAME']}")
    return run("apt-get", "indextargets", *query).stdout.split()[0]


def _unpack(suite, folder, packages, with_missing_libraries=()):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "lists/partial").mkdir(parents=True)
        (scratch / "archives/partial").mkdir(parents=True)
        keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
        (scratch / "list").write_text(f"deb [signed-by={keyring}] {debian_mirror()} {suite} main\n")
        apt = (
            *("apt-get", "-qq", "-oAPT::Sandbox::User=root", "-oDebug::NoLocking=true"),
            *(f"-oDir::Etc::sourcelist={scratch}/list", "-oDir::Etc::sourceparts=-"),
            *(f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}"),
        )
        run(*apt, "update", "--error-on=any")
        run(*apt, "download", *packages, cwd=scratch)
        if with_missing_libraries:
            only_download = ("--download-only", "--reinstall", "--no-install-recommends")
            run(*apt, "install", *only_download, *with_missing_libraries)
        for package in scratch.rglob("*.deb"):
            run("dpkg", "--extract", package, folder)


def _install_debian(folder):
    own_release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    _unpack(own_release, folder, STANDALONE, WITH_MISSING_LIBRARIES)
    _unpack("trixie", folder, FROM_DEBIAN_13)


def _from_conda_forge(name, *packages):
    def create(folder):
        if not shutil.which("micromamba"):
            raise SystemExit(f"micromamba is needed to install {name}. Put it on the PATH.")
        channel = ("--override-channels", "--channel=conda-forge")
        run("micromamba", "create", "--yes", "--quiet", "--prefix", folder, *channel, *packages)

    return cached(name, create) / "bin"


def helm():
    """Return the path of helm, which needs no root."""
    return _from_conda_forge(f"helm-{HELM_VERSION}", f"kubernetes-helm={HELM_VERSION}") / "helm"


def environment(version):
    """Install all that a cluster of this version needs, and return variables that find it."""
    cached(DEBIAN.name, _install_debian)
    kubernetes = _from_conda_forge(
        f"kubernetes-{version}", f"kubernetes-server={version}", f"kubernetes-client={version}"
    )
    unpacked = [DEBIAN / folder for folder in ("usr/bin", "usr/sbin", "bin", "sbin")]
    path = [kubernetes, helm().parent, *unpacked, os.environ["PATH"], "/usr/sbin"]
    libraries = [DEBIAN / "usr/lib" / MULTIARCH, DEBIAN / "lib" / MULTIARCH]
    libraries += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return {
        **os.environ,
        "PATH": os.pathsep.join(map(str, path)),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
    }
