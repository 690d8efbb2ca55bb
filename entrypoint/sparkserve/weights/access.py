"""Whether this user can use the cache, and how to get it back from root."""

import errno
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sparkserve.base.findings import Refusal, refuse
from sparkserve.weights.cache import RepoCache
from sparkserve.weights.source import hf_home, token_file

HOST_HF_HOME, HOST_HUB_CACHE = "HOST_HF_HOME", "HOST_HUB_CACHE"
"""In a container, the host's names for these two folders. compose.yaml sets them."""


def require_writable(cache: RepoCache) -> None:
    """Raise `PermissionError` unless a download could write its files. Writes nothing."""
    for folder in (cache.folder / "blobs", cache.folder / "snapshots", cache.records):
        existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
        if not os.access(existing, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, "this user cannot write there", str(existing))


@contextmanager
def permission_explained(cache: RepoCache, env: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        if problem.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise _refusal(cache, env, problem) from problem


def without_closed_token(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that hide a token that root saved. huggingface_hub fails on one that it cannot read."""
    try:
        token_file(env).open("rb").close()
    except PermissionError:
        return {"HF_TOKEN_PATH": os.devnull}
    except (FileNotFoundError, NotADirectoryError):
        pass  # nobody has logged in
    return {}


def chown_command(folder: str) -> str:
    """Write the command that gives a folder back to the user. A leading `~/` stays the shell's to expand."""
    quoted = f"~/{shlex.quote(folder[2:])}" if folder.startswith("~/") else shlex.quote(folder)
    return f'sudo chown -R "$(id -u):$(id -g)" {quoted}'


def _refusal(cache: RepoCache, env: Mapping[str, str], problem: OSError) -> Refusal:
    hub, home = cache.folder.parent, hf_home(env)
    host_hub, host_home = Path(env.get(HOST_HUB_CACHE, hub)), Path(env.get(HOST_HF_HOME, home))
    # A login from a root container closes HF_HOME itself. An open one may be a disk that has other uses.
    closed = hub.parent == home and os.path.exists(home) and not os.access(home, os.X_OK)
    whole = closed or (host_hub.parent == host_home and host_home.name == "huggingface")
    chown = chown_command(str(host_home if whole else host_hub))
    return refuse(
        "cache-not-writable",
        f"The cache cannot be used for {cache.repo}: {str(problem).replace(str(hub), str(host_hub))}",
        f"If a root container left files there, run `{chown}`. Otherwise set HF_HOME to a writable folder.",
    )
