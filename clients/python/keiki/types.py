"""What is sent and what comes back. The service's OpenAPI text describes each field."""

import os
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict


@dataclass(frozen=True)
class Upload:
    """A directory of this machine, which is sent to the service."""

    path: str | os.PathLike[str]


@dataclass(frozen=True)
class HostDirectory:
    """A directory of the service's machine, beneath one of its `--workspace-root`s."""

    path: str


@dataclass(frozen=True)
class Archive:
    """An artifact that is a tar archive."""

    sha256: str


@dataclass(frozen=True)
class Git:
    """One commit of a repository. `secret` names the token for its server."""

    repository: str
    commit: str | None = None
    secret: str | None = None


Workspace = Upload | HostDirectory | Archive | Git
WorkspaceMode = Literal["copy", "read-only"]


class Artifact(TypedDict):
    sha256: str
    bytes: int
    name: NotRequired[str]
    media_type: NotRequired[str | None]


class Patch(TypedDict):
    artifact: Artifact
    text: str | None
    written: list[str]
    deleted: list[str]
    ignored: int
    withheld: dict[str, str]


class Raised(TypedDict):
    name: str
    value: str
    traceback: str


class Result(TypedDict):
    type: Literal["value", "display"]
    data: dict[str, str]


class Timings(TypedDict):
    total_ms: float


class Run(TypedDict):
    run_id: str
    sandbox_id: str
    exit_code: int
    reason: Literal["exited", "signal", "timeout", "oom"]
    stdout: str
    stdout_base64: str | None
    stdout_truncated: bool
    stderr: str
    stderr_base64: str | None
    stderr_truncated: bool
    results: list[Result]
    results_truncated: bool
    error: Raised | None
    denied: list[dict[str, Any]]
    patch: Patch | None
    artifacts: list[Artifact]
    problems: list[str]
    timings: Timings


class Record(TypedDict):
    unix_ms: int
    tenant: str
    sandbox: NotRequired[str]
    run: NotRequired[str]
    kind: str
    details: dict[str, Any]
    previous: str
    hash: str
