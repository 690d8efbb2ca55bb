"""All traffic to the Hugging Face Hub, and what its failures mean."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from sparkserve.base.console import Advance
from sparkserve.base.findings import Refusal, refuse
from sparkserve.weights.cache import DEFAULT_BRANCH
from sparkserve.weights.manifest import FileEntry, Manifest
from sparkserve.weights.source import COMMIT, hub_token, is_on

_TIMEOUT_SECONDS = 30
_RETRY_PAUSES = (1, 5, 15)


class Hub:
    def __init__(self, repo: str, env: Mapping[str, str]) -> None:
        self._repo = repo
        self._token = hub_token(env)
        self._prefers_xet = is_on(env, "HF_XET_HIGH_PERFORMANCE")
        endpoint = env.get("HF_ENDPOINT", "").strip().rstrip("/") or None
        self._api = HfApi(endpoint=endpoint, token=self._token or False, library_name="sparkserve")

    def listing(self, revision: str | None) -> Manifest:
        name = revision or DEFAULT_BRANCH
        with self._explained(name):
            try:
                commit = self._api.model_info(self._repo, revision=name, timeout=_TIMEOUT_SECONDS).sha or ""
                if not COMMIT.fullmatch(commit) or (COMMIT.fullmatch(name) and commit != name):
                    raise ValueError(f"it gave {commit[:80]!r} as the commit of {name}")
                tree = self._api.list_repo_tree(self._repo, revision=commit, recursive=True)
                files = tuple(self._entry(file) for file in tree if isinstance(file, RepoFile))
            except (ValueError, KeyError, TypeError) as problem:
                raise self._bad_answer(problem) from problem
        return Manifest(self._repo, commit, files)

    def download(self, commit: str, entry: FileEntry, target: Path, advance: Advance) -> None:
        """Completes `target`, keeping the bytes that it already has.

        `hf_hub_download` discards a partial file when its process ends, so it is used only for Xet.
        """
        with self._explained(commit):
            for pause in (*_RETRY_PAUSES, None):
                try:
                    if self._prefers_xet or entry.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
                        self._download_whole(commit, entry, target, advance)
                    else:
                        self._resume(commit, entry, target, advance)
                    return
                except errors.HfHubHTTPError as problem:
                    if pause is None or not problem.response.is_server_error:
                        raise
                    time.sleep(pause)

    def _resume(self, commit: str, entry: FileEntry, target: Path, advance: Advance) -> None:
        with target.open("ab") as file:
            http_get(
                hf_hub_url(self._repo, entry.path, revision=commit, endpoint=self._api.endpoint),
                file,
                resume_size=file.tell(),
                headers=build_hf_headers(token=self._token or False, library_name="sparkserve"),
                expected_size=entry.size,
                displayed_filename=entry.path,
                tqdm_class=_meter(advance),
            )
            file.flush()
            os.fsync(file.fileno())

    def _download_whole(self, commit: str, entry: FileEntry, target: Path, advance: Advance) -> None:
        scratch = target.with_suffix(".whole")
        target.unlink(missing_ok=True)
        if scratch.exists():
            shutil.rmtree(scratch)
        try:
            fetched = self._api.hf_hub_download(
                self._repo,
                entry.path,
                revision=commit,
                cache_dir=scratch,
                local_dir=scratch,
                tqdm_class=_meter(advance),
            )
            Path(fetched).replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _entry(self, file: RepoFile) -> FileEntry:
        digest = file.lfs.sha256 if file.lfs else file.blob_id
        if digest.startswith("*"):
            # The Hub lists a gated repository to everyone, but masks its hashes.
            raise self._no_access("is gated")
        return FileEntry(file.path, file.size, digest)

    @contextmanager
    def _explained(self, revision: str) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as problem:
            raise self._no_access("is gated") from problem
        except errors.RepositoryNotFoundError as problem:
            raise self._no_access("does not exist or is private") from problem
        except errors.RevisionNotFoundError as problem:
            raise refuse(
                "revision-not-found",
                f"{self._repo} has no revision {revision}",
                f"Choose one from https://huggingface.co/{self._repo}/commits and put it in the recipe. "
                "If the recipe pins none, run `sparkserve download RECIPE --update`.",
            ) from problem
        except errors.HfHubHTTPError as problem:
            status = problem.response.status_code
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                raise self._no_access(f"was refused with HTTP {status}") from problem
            raise self._unreachable(f"HTTP {status}") from problem
        except (httpx2.HTTPError, httpx2.InvalidURL, errors.OfflineModeIsEnabled) as problem:
            raise self._unreachable(f"{type(problem).__name__}: {problem}") from problem
        except OSError as problem:
            # The library reports a transfer of the wrong length as an OSError without a number.
            if problem.errno is not None:
                raise
            raise self._unreachable(str(problem).partition("\n")[0]) from problem

    def _no_access(self, reason: str) -> Refusal:
        token = "the token that was sent gives no access" if self._token else "no token was found"
        return refuse(
            "model-inaccessible",
            f"{self._repo} {reason}, and {token}",
            f"Check the name, accept any terms at https://huggingface.co/{self._repo}, "
            "and set HF_TOKEN in .env to a token of that account.",
        )

    def _unreachable(self, cause: str) -> Refusal:
        return refuse(
            "hub-unreachable",
            f"{self._repo} could not be fetched from the Hub ({cause})",
            "Check the network, any proxy and HF_ENDPOINT, then try again: the download will resume.",
        )

    def _bad_answer(self, problem: Exception) -> Refusal:
        return refuse(
            "hub-bad-answer",
            f"The Hub's listing of {self._repo} cannot be used: {problem}",
            "Check that HF_ENDPOINT, if set, is a Hugging Face mirror, and that no proxy answers for it.",
        )


def _meter(advance: Advance) -> Any:
    """A class with as much of a tqdm bar as huggingface_hub uses, which passes on the bytes written."""

    class Meter(AbstractContextManager["Meter"]):
        def __init__(self, total: int | None = None, **_: object) -> None:
            self.total = total

        def update(self, amount: float | None = 1) -> None:
            advance(int(amount or 0))

        def _ignore(self, *_: object, **__: object) -> None:
            return None

        __exit__ = update_transfer = set_postfix_str = set_transfer_postfix_str = refresh = _ignore

    return Meter
