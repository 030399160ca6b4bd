"""E2B's Sandbox, with what keiki adds: workspaces, patches, secrets, artifacts and audit."""

from .client import Client, KeikiError, MissingNodes
from .sandbox import Sandbox
from .types import Archive, Artifact, Git, HostDirectory, Patch, Record, Run, Upload, Workspace

__all__ = [
    "Archive",
    "Artifact",
    "Client",
    "Git",
    "HostDirectory",
    "KeikiError",
    "MissingNodes",
    "Patch",
    "Record",
    "Run",
    "Sandbox",
    "Upload",
    "Workspace",
]
