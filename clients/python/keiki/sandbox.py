"""E2B's Sandbox, with a workspace."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, cast

import e2b_code_interpreter

from .client import Client, segment
from .types import Artifact, Patch, Record, Workspace, WorkspaceMode


class Sandbox(e2b_code_interpreter.Sandbox):
    """All of E2B's methods work, and those below work on a sandbox from `create` too."""

    @classmethod
    def open(
        cls,
        workspace: Workspace | None = None,
        *,
        template: str | None = None,
        timeout: int | None = None,
        auto_pause: bool = False,
        metadata: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        workspace_mode: WorkspaceMode = "copy",
        secrets: Sequence[str] = (),
        client: Client | None = None,
    ) -> Self:
        """Makes a sandbox whose jobs and relative paths start in its workspace."""
        client = client or Client()
        with client._source(workspace) as source:
            body = {
                "template": template,
                "timeout": timeout,
                "auto_pause": auto_pause,
                "metadata": dict(metadata or {}),
                "env": dict(env or {}),
                "workspace": source,
                "workspace_mode": workspace_mode,
                "secrets": secrets,
            }
            made = client.call("POST", "/sandboxes", json=body)
        # Connecting only ever lengthens a sandbox's life.
        sandbox = cls.connect(
            made["sandbox_id"],
            1,
            api_key=client.api_key,
            api_url=client.url,
            sandbox_url=client.url,
        )
        sandbox.client = client
        return cast(Self, sandbox)

    @functools.cached_property
    def client(self) -> Client:
        return Client(self.connection_config.api_url, self.connection_config.api_key)

    def patch(self, *, include_ignored: bool = False) -> Patch:
        """All changes to the workspace so far, for `git apply`. It is kept as an artifact."""
        return cast(Patch, self._ask("patch", include_ignored=include_ignored))

    def rollback(self, snapshot: str) -> None:
        """Goes back to a snapshot from `create_snapshot`, by its id or its name."""
        self._ask("rollback", snapshot=snapshot)

    def keep(self, path: str) -> Artifact:
        """Keeps a file as an artifact, which outlives the sandbox."""
        return cast(Artifact, self._ask("artifacts", path=path))

    def audit(self, kind: str | None = None) -> Iterator[Record]:
        return self.client.audit(sandbox=self.sandbox_id, kind=kind)

    def _ask(self, action: str, **body: object) -> Any:
        return self.client.call(
            "POST", f"/sandboxes/{segment(self.sandbox_id)}/{action}", json=body
        )
