"""Add, update and remove sources: the only code that runs git."""

import os
import shutil
import subprocess
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from sparkserve.base.console import say
from sparkserve.base.entries import clip, hide_logins
from sparkserve.base.files import exclusive, write_atomically
from sparkserve.base.findings import refuse, warning
from sparkserve.recipes.sources.layout import layout_of
from sparkserve.recipes.sources.store import (
    COMMIT,
    NAME,
    RECORD,
    WELL_KNOWN,
    Source,
    Tree,
    read_source,
    source_folder,
    source_names,
    sources_folder,
)

MAX_FILES = 50_000
MAX_BYTES = 10**9
TIMEOUT_S = 600

_GIT_ENV = {
    "GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh",  # another would run a program that the address names
    "GIT_LFS_SKIP_SMUDGE": "1",
    "GIT_TERMINAL_PROMPT": "0",  # GitHub asks for a password where a repository's name is mistyped
}
_OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")


def add_source(name: str, url: str | None = None, ref: str | None = None) -> Source:
    """Fetch a repository, and hold it at the commit that `ref` names today."""
    if not NAME.fullmatch(name):
        fix = "Write `sparkserve source add NAME GIT_URL`, with up to 40 small letters, digits, - and _."
        raise refuse("bad-source", f"{clip(hide_logins(name), 80)!r} cannot be a source's name", fix)
    if not (url := (url or "").strip() or WELL_KNOWN.get(name)):
        fix = f"Add its GIT_URL. Only these are known by name: {', '.join(WELL_KNOWN)}."
        raise refuse("bad-source", f"the source {name} needs an address", fix)
    with _alone():
        if name in source_names():
            fix = f"Run `sparkserve source update {name}`, or remove it first."
            raise refuse("source-exists", f"there is a source named {name} already", fix)
        return _fetch(name, os.path.abspath(url) if os.path.exists(url) else url, ref)


def update_source(name: str, ref: str | None = None) -> tuple[Source, Source]:
    """Move a source to the commit that its `ref` names now. Returns it as it was, and as it is."""
    with _alone():
        old = read_source(name)
        new = _fetch(name, old.url, ref or old.ref)
        if new.tree != old.tree:  # the commit before stays, for a server that was started from it
            for path in new.tree.path.parent.iterdir():
                if COMMIT.fullmatch(path.name) and path not in (old.tree.path, new.tree.path):
                    shutil.rmtree(path)
    return old, new


def remove_source(name: str) -> None:
    with _alone():
        shutil.rmtree(source_folder(name))


def _alone() -> AbstractContextManager[None]:
    return exclusive(sources_folder() / ".lock", "changing the sources")


def _fetch(name: str, url: str, ref: str | None) -> Source:
    """The record is written last, so a failure or a kill leaves the source as it was."""
    if ref is not None and (not ref or ref.startswith(("-", "+")) or ":" in ref or "*" in ref):
        raise refuse("bad-source", f"{clip(ref, 80)!r} is no branch, tag or commit", "Correct --ref.")
    say(f"Fetching {hide_logins(url)}...")
    for abandoned in sources_folder().glob(".fetch-*"):
        shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(prefix=".fetch-", dir=sources_folder()) as scratch:
        repository, files = Path(scratch, "git"), Path(scratch, "files")
        _git(repository, url, "init", "--bare", "--template=")
        _git(repository, url, "fetch", "--depth=1", "--no-tags", "--", url, ref or "HEAD")
        commit = _git(repository, url, "rev-parse", "FETCH_HEAD^{commit}").strip()
        source = Source(url, ref, Tree(sources_folder() / name / commit))
        if not source.tree.path.is_dir():
            _check_size(_git(repository, url, "ls-tree", "-r", "--long", commit), url)
            files.mkdir()
            _git(repository, url, f"--work-tree={files}", "read-tree", "--reset", "-u", commit)
            _drop_links_that_leave(files)
            layout_of(files, name)  # refuses a manifest that cannot be followed
            source.tree.path.parent.mkdir(exist_ok=True)
            files.rename(source.tree.path)
    write_atomically(
        source.tree.path.with_name(RECORD), source.as_record(), mode=0o600
    )  # it may hold a login
    return source


def _git(repository: Path, url: str, *words: str) -> str:
    if shutil.which("git") is None:
        raise refuse("no-git", "sources need git, which is not installed", "Run: sudo apt install git")
    env = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY}
    command = ["git", "-c", "core.autocrlf=false", f"--git-dir={repository}", *words]
    try:
        done = subprocess.run(
            command,
            env=env | _GIT_ENV,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_S,
        )
        if done.returncode == 0:
            return done.stdout
        cause = " ".join(done.stderr.split())
    except subprocess.TimeoutExpired:
        cause = f"git did not finish in {TIMEOUT_S} s"
    raise refuse(
        "source-unavailable",
        hide_logins(f"cannot fetch {url}: {clip(cause, 500)}"),
        "Check the address and the network. A commit needs its full hash, and a private repository "
        "an SSH key or a credential helper.",
    )


def _check_size(listing: str, url: str) -> None:
    sizes = [line.split()[3] for line in listing.splitlines()]  # a submodule's is "-"
    if len(sizes) > MAX_FILES or sum(int(size) for size in sizes if size.isdigit()) > MAX_BYTES:
        message = f"{hide_logins(url)} passes the limit of {MAX_FILES:,} files or {MAX_BYTES // 10**9} GB"
        raise refuse("bad-source", message, "Clone it yourself, and name a recipe by its path.")


def _drop_links_that_leave(tree: Path) -> None:
    """Through such a link, a mod would take a file of this machine into its image."""
    top = os.path.realpath(tree)
    links = [path for path in tree.rglob("*") if path.is_symlink()]
    for link in [link for link in links if not Path(os.path.realpath(link)).is_relative_to(top)]:
        link.unlink()
        message = f"{str(link.relative_to(tree))!r} is left out: it is a link that leaves the repository"
        say(str(warning("bad-source", message, "Nothing, unless a mod needs it.")))
