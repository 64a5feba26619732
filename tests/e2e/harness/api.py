"""A small client for the API server. Polling through kubectl would take most of the CPU."""

import http.client
import json
import ssl
from pathlib import Path
from urllib.parse import urlencode

import yaml

from tests.e2e.harness.isolation import SERVICE_IP
from tests.e2e.harness.processes import PATIENCE_SECONDS


class ApiError(Exception):
    """The API server refused a request. `status` is the HTTP code."""

    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


def objects_in(source):
    """Return the objects in a dict, a list of dicts, YAML text or a YAML file's `Path`."""
    if isinstance(source, dict):
        return [source]
    if isinstance(source, Path):
        source = source.read_text()
    return list(filter(None, yaml.safe_load_all(source) if isinstance(source, str) else source))


class Api:
    """Objects are plain dicts. A kind is given as `ResourceSlice` or as `resourceslices`."""

    def __init__(self, certificate, token):
        self._tls = ssl.create_default_context(cafile=certificate)
        self._token = token
        self._kinds = {}

    def request(self, method, path, body=None, content_type="application/json"):
        """Send one request and return the text of the reply."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": content_type}
        link = http.client.HTTPSConnection(SERVICE_IP, context=self._tls, timeout=PATIENCE_SECONDS)
        try:
            link.request(method, path, None if body is None else json.dumps(body), headers)
            reply = link.getresponse()
            text = reply.read().decode()
        finally:
            link.close()
        if reply.status >= 400:
            raise ApiError(reply.status, f"{method} {path}: {text}")
        return text

    def serves(self, kind):
        if not self._kinds:
            groups = json.loads(self.request("GET", "/apis"))["groups"]
            versions = [group["preferredVersion"]["groupVersion"] for group in groups]
            for prefix in ["/api/v1", *(f"/apis/{version}" for version in versions)]:
                for resource in json.loads(self.request("GET", prefix))["resources"]:
                    if "/" not in resource["name"]:
                        for name in (resource["name"], resource["kind"].lower()):
                            self._kinds.setdefault(name, (prefix, resource))
        return kind.lower() in self._kinds

    def _path(self, kind, name, namespace):
        if not self.serves(kind):
            raise ApiError(404, f"this cluster does not serve {kind}")
        prefix, resource = self._kinds[kind.lower()]
        scope = f"/namespaces/{namespace}" if resource["namespaced"] and namespace else ""
        return f"{prefix}{scope}/{resource['name']}" + (f"/{name}" if name else "")

    def get(self, kind, name, namespace="default"):
        """Return one object, or None if there is none of that name."""
        path = self._path(kind, name, namespace)
        try:
            return json.loads(self.request("GET", path))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def list(self, kind, namespace=None, labels="", fields=""):
        """Return the objects that match both selectors, by default from every namespace."""
        query = urlencode({"labelSelector": labels, "fieldSelector": fields})
        reply = self.request("GET", f"{self._path(kind, None, namespace)}?{query}")
        return json.loads(reply).get("items", [])  # Kubernetes 1.30 leaves out some empty lists.

    def apply(self, *sources):
        """Create or update all that `objects_in` finds, and return the stored objects."""
        stored = []
        for item in (item for source in sources for item in objects_in(source)):
            metadata = item["metadata"]
            path = self._path(item["kind"], metadata["name"], metadata.get("namespace", "default"))
            path += "?fieldManager=e2e&force=true&fieldValidation=Strict"
            reply = self.request("PATCH", path, item, "application/apply-patch+yaml")
            stored.append(json.loads(reply))
        return stored

    def patch(self, kind, name, changes, namespace="default", subresource=None):
        """Merge `changes` into an object. A value of None removes its key."""
        path = self._path(kind, name, namespace) + (f"/{subresource}" if subresource else "")
        return json.loads(self.request("PATCH", path, changes, "application/merge-patch+json"))

    def delete(self, kind, name, namespace="default", grace=0):
        """Delete an object if it exists, without waiting. With no grace, a pod goes by force."""
        options = {"gracePeriodSeconds": grace, "propagationPolicy": "Background"}
        path = self._path(kind, name, namespace)
        try:
            self.request("DELETE", path, options)
        except ApiError as error:
            if error.status != 404:
                raise
