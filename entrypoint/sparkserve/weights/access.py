"""Whether this user can use the cache, and how to get it back from root."""

import errno
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sparkserve.base.findings import Refusal, refuse
from sparkserve.weights.cache import RepoCache
from sparkserve.weights.source import hf_home

HOST_HUB_CACHE = "HOST_HUB_CACHE"
"""In a container, the host's name for the cache. compose.yaml sets it."""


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


def _refusal(cache: RepoCache, env: Mapping[str, str], problem: OSError) -> Refusal:
    hub = cache.folder.parent
    if on_host := env.get(HOST_HUB_CACHE):
        folder, cause = Path(on_host), str(problem).replace(str(hub), on_host)
    else:
        # A login from a root container closes the folder above the cache.
        folder, cause = hf_home(env) if hub.parent == hf_home(env) else hub, str(problem)
    quoted = f"~/{shlex.quote(str(folder)[2:])}" if folder.parts[:1] == ("~",) else shlex.quote(str(folder))
    return refuse(
        "cache-not-writable",
        f"The cache cannot be used for {cache.repo}: {cause}",
        f'If a root container left files there, run `sudo chown -R "$(id -u):$(id -g)" {quoted}`. '
        "Otherwise set HF_HOME to a writable folder.",
    )
