"""E2B's Sandbox, with what keiki adds: workspaces, patches, secrets, artifacts and audit."""

from .client import Client, KeikiError, MissingNodes
from .sandbox import Sandbox
from .types import (
    Archive,
    Artifact,
    Git,
    HostDirectory,
    Patch,
    Raised,
    Record,
    Result,
    Run,
    Timings,
    Upload,
    Workspace,
    WorkspaceMode,
)

__all__ = [
    "Archive",
    "Artifact",
    "Client",
    "Git",
    "HostDirectory",
    "KeikiError",
    "MissingNodes",
    "Patch",
    "Raised",
    "Record",
    "Result",
    "Run",
    "Sandbox",
    "Timings",
    "Upload",
    "Workspace",
    "WorkspaceMode",
]
