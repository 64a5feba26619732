"""A small stand-in for the API server: lists, watches, versions and faults, on a port of its own."""

import contextlib
import copy
import json
import re
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_PATH = re.compile(r"(?:/api/v1|/apis/[^/]+/v1)(?:/namespaces/([^/]+))?(?:/([a-z]+)(?:/([^/]+))?)?")


class Refused(Exception):
    pass


class ApiServer:
    """Use it in a `with` block. `requests` has (method, kind) of each request; a watch's method is WATCH."""

    def __init__(self):
        self.serves_dra = True
        self.dropped_fields = set()  # Of a slice's devices, as with a feature gate off.
        self.refusals = {}  # HTTP status by kind, or by None for every kind.
        self.is_mute = False  # Watches that are open when this is set hang, as on a dead connection.
        self.requests = []
        self.history = []  # (type, kind, object) of each change. Its version is its place, from 1.
        self._objects = {}
        self._forgotten = 0
        self._epoch = 0
        self._changed = threading.Condition()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"api": self}))

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.end_watches()
        self._http.shutdown()
        self._http.server_close()

    def write_kubeconfig(self, file, user=None):
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{self._http.server_port}"}}],
            "users": [{"name": "u", "user": user or {"token": "t"}}],
        }
        file.write_text(json.dumps(config))
        return file

    @property
    def writes(self):
        return [each for each in self.requests if each[0] not in ("GET", "WATCH")]

    def items(self, kind):
        with self._changed:
            return [item for (of, *_), item in self._objects.items() if of == kind]

    def put(self, kind, item):
        with self._changed:
            item = copy.deepcopy(item)
            metadata = item["metadata"]
            key = kind, metadata.get("namespace"), metadata["name"]
            before = self._objects.get(key)
            metadata.setdefault("uid", before["metadata"]["uid"] if before else str(uuid.uuid4()))
            self._objects[key] = item
            return self._record("MODIFIED" if before else "ADDED", kind, item)

    def remove(self, kind, name, namespace=None):
        with self._changed:
            return self._record("DELETED", kind, copy.deepcopy(self._objects.pop((kind, namespace, name))))

    def end_watches(self, *, forget=False):
        """With `forget`, every earlier version is too old to watch from."""
        with self._changed:
            self._epoch += 1
            self._forgotten = len(self.history) if forget else self._forgotten
            self._changed.notify_all()

    def answer(self, method, kind, namespace, name, query, body):
        with self._changed:
            if method == "GET" and not name:
                items = [item for item in self.items(kind) if _selected(item, query)]
                start = int(query.get("continue", 0))
                end = start + int(query.get("limit", len(items)))
                more = {"continue": str(end)} if end < len(items) else {}
                return {
                    "metadata": {"resourceVersion": str(len(self.history)), **more},
                    "items": items[start:end],
                }
            stored = self._objects.get((kind, namespace, name or body["metadata"]["name"]))
            if (stored is None) != (method == "POST"):
                raise Refused(409 if stored else 404)
            if method == "GET":
                return stored
            if method == "DELETE":
                return self.remove(kind, name, namespace)
            if method == "PATCH":
                labels = stored["metadata"].get("labels", {}) | body["metadata"]["labels"]
                labels = {key: value for key, value in labels.items() if value is not None}
                return self.put(kind, stored | {"metadata": stored["metadata"] | {"labels": labels}})
            if stored and body["metadata"]["resourceVersion"] != stored["metadata"]["resourceVersion"]:
                raise Refused(409)
            for device in body.get("spec", {}).get("devices", ()):
                for field in self.dropped_fields:
                    device.pop(field, None)
            return body if "dryRun" in query else self.put(kind, body)

    def watch(self, kind, query):
        version, epoch = int(query["resourceVersion"]), self._epoch
        deadline = time.monotonic() + int(query["timeoutSeconds"])
        if version < self._forgotten:
            yield {"type": "ERROR", "object": {"code": 410, "message": "too old"}}
            return
        is_dead = False
        while True:
            with self._changed:
                is_dead |= self.is_mute
                if epoch != self._epoch or (time.monotonic() > deadline and not is_dead):
                    return
                if is_dead or version == len(self.history):
                    self._changed.wait(0.5)
                    continue
                changes, version = self.history[version:], len(self.history)
            for change, of, item in changes:
                if of == kind and (_selected(item, query) or "labelSelector" in query):
                    yield {"type": change if _selected(item, query) else "DELETED", "object": item}

    def _record(self, change, kind, item):
        item["metadata"]["resourceVersion"] = str(len(self.history) + 1)
        self.history.append((change, kind, item))
        self._changed.notify_all()
        return item


def _selected(item, query):
    for term in filter(None, query.get("fieldSelector", "").split(",")):
        section, field, value = re.split("[.=]", term, maxsplit=2)
        if item.get(section, {}).get(field, "") != value:
            return False
    labels = filter(None, query.get("labelSelector", "").split(","))
    return all(label in item["metadata"].get("labels", {}) for label in labels)


class _Handler(BaseHTTPRequestHandler):
    api: ApiServer

    def do_GET(self):
        url = urlsplit(self.path)
        namespace, kind, name = (part and unquote(part) for part in _PATH.fullmatch(url.path).groups())
        query = dict(parse_qsl(url.query))
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.api.requests.append(("WATCH" if "watch" in query else self.command, kind))
        self.api.authorization = self.headers.get("Authorization")
        try:
            if status := self.api.refusals.get(None) or self.api.refusals.get(kind):
                raise Refused(status)
            if "resource.k8s.io" in url.path and not self.api.serves_dra:
                raise Refused(404)
            if "watch" in query:
                self._reply(200, self.api.watch(kind, query))
            else:
                self._reply(
                    200, [self.api.answer(self.command, kind, namespace, name, query, body) if kind else {}]
                )
        except Refused as refusal:
            self._reply(refusal.args[0], [{"message": f"refused with {refusal}"}])

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def _reply(self, status, objects):
        with contextlib.suppress(OSError):  # The client may have given up.
            self.send_response(status)
            self.end_headers()
            for each in objects:
                self.wfile.write(json.dumps(each, ensure_ascii=False).encode() + b"\n")

    def log_message(self, *_):
        pass
