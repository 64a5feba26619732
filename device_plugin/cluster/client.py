"""Requests to the API server, in plain JSON.

lightkube reads the credentials and makes the connection. Its models are not used, as they drop the fields
that they do not know, and neither is its watch, which waits for ever on a dead connection.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2 as httpx
import msgspec
import yaml
from lightkube import ConfigError, KubeConfig
from lightkube.config import client_adapter
from lightkube.config.models import User

from device_plugin import __version__
from device_plugin.model.errors import UserError

Json = dict[str, Any]

NODES = "/api/v1/nodes"
PODS = "/api/v1/pods"
DRA = "/apis/resource.k8s.io/v1"
SLICES = f"{DRA}/resourceslices"

REQUEST_SECONDS = 10.0  # Several requests fit into the 45 s that the kubelet gives a prepare.


class ApiError(Exception):
    """A request failed. `status` is the HTTP code, or None if no answer came."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_outage(self) -> bool:
        return self.status is None or self.status == 429 or self.status >= 500


def path(collection: str, *names: str) -> str:
    """Join a path. A name stays one segment, whatever is in it."""
    return "/".join([collection, *(quote(name, safe="").replace("..", "%2E%2E") for name in names)])


def clipped(text: str, max_bytes: int) -> str:
    """The API server's limits count bytes of UTF-8. A character that would be cut is left out."""
    return text.encode(errors="replace")[:max_bytes].decode(errors="ignore")


class Client:
    """Any thread may call it. Each method raises ApiError and nothing else."""

    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def get(self, path: str, query: Mapping[str, str] | None = None, accept: str | None = None) -> Json:
        return self._send("GET", path, params=query, headers={"Accept": accept} if accept else None)

    def find(self, path: str) -> Json | None:
        """Return None if there is no such thing."""
        try:
            return self.get(path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def create(self, collection: str, body: Json, *, dry_run: bool = False) -> Json:
        return self._send("POST", collection, json=body, params={"dryRun": "All"} if dry_run else None)

    def replace(self, path: str, body: Json) -> Json:
        return self._send("PUT", path, json=body)

    def patch(self, path: str, body: Json) -> Json:
        return self._send("PATCH", path, json=body, headers={"Content-Type": "application/merge-patch+json"})

    def delete(self, path: str) -> None:
        """What is gone already is no error."""
        try:
            self._send("DELETE", path)
        except ApiError as error:
            if error.status != 404:
                raise

    @contextlib.contextmanager
    def stream(
        self, path: str, query: Mapping[str, str], accept: str | None, silence: float
    ) -> Iterator[Iterator[Json]]:
        """Open a watch. `silence` seconds without a byte mean that the connection is dead."""
        timeout = httpx.Timeout(REQUEST_SECONDS, read=silence)
        headers = {"Accept": accept} if accept else None
        with (
            _as_api_error(),
            self._http.stream("GET", path, params=query, headers=headers, timeout=timeout) as reply,
        ):
            _check(reply)
            yield _events(reply)

    def _send(self, method: str, path: str, **details: Any) -> Json:
        with _as_api_error():
            reply = self._http.request(method, path, **details)
            _check(reply)
            return msgspec.json.decode(reply.content, type=Json)


def connect(kubeconfig: Path | None) -> Client:
    """Read the credentials: the file's, or with None the pod's service account. Makes no request."""
    source = kubeconfig or "the pod's service account"
    try:
        if kubeconfig:
            loaded = KubeConfig.from_dict(yaml.safe_load(kubeconfig.read_bytes()), kubeconfig)
        else:
            loaded = KubeConfig.from_service_account()
        config = loaded.get()
        assert config is not None
        parameters = client_adapter.ConnectionParams(timeout=httpx.Timeout(REQUEST_SECONDS))
        http = client_adapter.Client(config._replace(user=config.user or User()), parameters)
        if http.base_url.scheme not in ("http", "https"):
            raise ValueError("its server is not an http or https address")
    except (
        *(OSError, ConfigError, yaml.YAMLError, httpx.InvalidURL),
        *(ValueError, LookupError, TypeError, AttributeError, RecursionError),
    ) as error:
        raise UserError(
            f"cannot use {source} to reach the API server: {_what_is_wrong(error)}. "
            "Pass --kubeconfig with a file that kubectl can use."
        ) from error
    http.headers.update({"User-Agent": f"numa-device-plugin/{__version__}", "Accept": "application/json"})
    logging.getLogger(httpx.__name__).setLevel(logging.WARNING)  # It would log every request.
    return Client(http)


def _what_is_wrong(error: Exception) -> str:
    if isinstance(error, yaml.YAMLError):
        return "it is not valid YAML"  # The parser's own text quotes the file, which may hold a key.
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    if isinstance(error, TypeError | AttributeError):
        return "it is not a kubeconfig"
    return str(error)


@contextlib.contextmanager
def _as_api_error() -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL, ConfigError, OSError, ValueError) as error:
        raise ApiError(None, str(error) or type(error).__name__) from error


def _check(reply: httpx.Response) -> None:
    if reply.is_success:
        return
    try:
        message = str(msgspec.json.decode(reply.read())["message"])
    except (ValueError, LookupError, TypeError):
        message = f"{reply.status_code} {reply.reason_phrase}"
    raise ApiError(reply.status_code, message[:500])


def _events(reply: httpx.Response) -> Iterator[Json]:
    # Not iter_lines, which also splits at Unicode's line ends. An annotation may have one.
    rest = b""
    for chunk in reply.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (msgspec.json.decode(line, type=Json) for line in lines if line)
