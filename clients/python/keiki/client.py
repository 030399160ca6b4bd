"""The calls under /keiki/v1 that need no sandbox."""

import contextlib
import dataclasses
import os
import tarfile
import tempfile
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import IO, Any, cast
from urllib.parse import quote

import httpx
from e2b import SandboxException

from .types import (
    Archive,
    Artifact,
    Git,
    HostDirectory,
    Record,
    Run,
    Upload,
    Workspace,
    WorkspaceMode,
)

DEFAULT_URL = "http://127.0.0.1:7483"


class KeikiError(SandboxException):
    """The service has refused a call."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


class MissingNodes(UserWarning):
    """Some nodes behind a gateway did not answer, so a list or a removal is not whole."""


class Client:
    """One tenant's way to a service: by default, KEIKI_URL with KEIKI_API_KEY."""

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        env = os.environ.get
        self.url = (url or env("KEIKI_URL") or DEFAULT_URL).rstrip("/")
        self.api_key = (api_key or env("KEIKI_API_KEY") or "").strip()
        if not self.api_key:
            raise ValueError("KEIKI_API_KEY is not set; `keiki key create` makes a key")
        # A job has a timeout of its own.
        self._http = httpx.Client(
            base_url=f"{self.url}/keiki/v1",
            headers={"X-API-Key": self.api_key},
            timeout=httpx.Timeout(None, connect=30),
        )

    def close(self) -> None:
        self._http.close()

    def call(self, method: str, path: str, **request: Any) -> Any:
        """Any route beneath /keiki/v1, with the arguments of `httpx.request`."""
        answer = _checked(self._http.request(method, path, **request))
        return answer.json() if answer.content else None

    def run(
        self,
        code: str | None = None,
        *,
        command: Sequence[str] | None = None,
        language: str | None = None,
        stdin: str | None = None,
        timeout: int | None = None,
        user: str | None = None,
        template: str | None = None,
        env: Mapping[str, str] | None = None,
        workspace: Workspace | None = None,
        workspace_mode: WorkspaceMode = "copy",
        secrets: Sequence[str] = (),
        patch: bool = False,
        artifacts: bool = False,
        files: Sequence[str] = (),
        traceparent: str | None = None,
    ) -> Run:
        """Runs `code` or a `command` in a new sandbox, and ends that. A failed job is no error."""
        with self._source(workspace) as source:
            body = {
                "code": code,
                "command": command,
                "language": language,
                "stdin": stdin,
                "timeout": timeout,
                "user": user,
                "template": template,
                "env": dict(env or {}),
                "workspace": source,
                "workspace_mode": workspace_mode,
                "secrets": secrets,
                "patch": patch,
                "artifacts": artifacts,
                "files": files,
            }
            headers = {"traceparent": traceparent} if traceparent else {}
            return cast(Run, self.call("POST", "/run", json=body, headers=headers))

    def set_secret(self, name: str, value: str, hosts: Sequence[str]) -> None:
        """Has the proxy send `value` to `hosts` for the sandboxes that name this secret."""
        self.call("PUT", f"/secrets/{segment(name)}", json={"value": value, "hosts": hosts})

    def remove_secret(self, name: str) -> None:
        self.call("DELETE", f"/secrets/{segment(name)}")

    def secrets(self) -> dict[str, list[str]]:
        """The hosts of each."""
        return cast(dict[str, list[str]], self.call("GET", "/secrets"))

    def upload(self, content: bytes | IO[bytes]) -> Artifact:
        return cast(Artifact, self.call("POST", "/artifacts", content=content))

    def download(self, sha256: str) -> Iterator[bytes]:
        """An artifact, in pieces."""
        with self._http.stream("GET", f"/artifacts/{segment(sha256)}") as answer:
            yield from _checked(answer).iter_bytes()

    def remove_artifact(self, sha256: str) -> None:
        self.call("DELETE", f"/artifacts/{segment(sha256)}")

    def artifacts(self) -> Iterator[Artifact]:
        after = ""
        while page := self.call("GET", "/artifacts", params={"after": after}):
            yield from page
            after = page[-1]["sha256"]

    def audit(
        self,
        *,
        sandbox: str | None = None,
        run: str | None = None,
        kind: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Iterator[Record]:
        """The tenant's records that match all that is given, oldest first."""
        query = {"sandbox": sandbox, "run": run, "kind": kind}
        for name, time in ("since", since), ("until", until):
            query[name] = time.astimezone().isoformat() if time else None
        while True:
            page = self.call("GET", "/audit", params=query)
            yield from page["records"]
            if page["next"] is None:
                return
            query["after"] = page["next"]

    @contextlib.contextmanager
    def _source(self, workspace: Workspace | None) -> Iterator[dict[str, Any] | None]:
        """A workspace as a request has it. An upload lasts for the block."""
        if workspace is None:
            yield None
        elif isinstance(workspace, HostDirectory):
            yield {"directory": workspace.path}
        elif isinstance(workspace, Archive):
            yield {"archive": workspace.sha256}
        elif isinstance(workspace, Git):
            yield {"git": dataclasses.asdict(workspace)}
        elif isinstance(workspace, Upload):
            sha256 = self._upload_directory(os.path.realpath(workspace.path))
            try:
                yield {"archive": sha256}
            finally:
                self.remove_artifact(sha256)
        else:
            raise TypeError("workspace: expected an Upload, a HostDirectory, an Archive or a Git")

    def _upload_directory(self, path: str) -> str:
        if not os.path.isdir(path):
            raise NotADirectoryError(path)
        # This makes its hash its own, so that removing it takes no other upload away.
        mark = {"comment": uuid.uuid4().hex}
        with tempfile.TemporaryFile() as file:
            with tarfile.open(None, "w:gz", file, compresslevel=1, pax_headers=mark) as archive:
                archive.add(path, ".")
            file.seek(0)
            return self.upload(file)["sha256"]


def segment(text: str) -> str:
    """`text` as one step of a path."""
    return quote(text, safe="").replace(".", "%2E")


def _checked(answer: httpx.Response) -> httpx.Response:
    if nodes := answer.headers.get("keiki-missing-nodes"):
        warnings.warn(f"the answer lacks these nodes: {nodes}", MissingNodes, stacklevel=4)
    if answer.is_success:
        return answer
    answer.read()
    try:
        message = answer.json()["message"]
    except (ValueError, KeyError, TypeError):
        message = answer.reason_phrase
    raise KeikiError(answer.status_code, message)
