"""All traffic to the Hugging Face Hub, and what its failures mean."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from sparkserve.base.console import Advance, Say, format_size, say
from sparkserve.base.findings import Refusal, refuse
from sparkserve.weights import retry
from sparkserve.weights.cache import DEFAULT_BRANCH
from sparkserve.weights.manifest import FileEntry, Manifest
from sparkserve.weights.source import COMMIT, hub_token, is_on
from sparkserve.weights.xet import fetch_whole

_TIMEOUT_SECONDS = 30
_Result = TypeVar("_Result")


class Hub:
    """One repository. Unless `patient` is off, a call outlasts an outage, and says so to `report`."""

    def __init__(self, repo: str, env: Mapping[str, str], *, report: Say = say, patient: bool = True) -> None:
        self._repo = repo
        self._token = hub_token(env)
        self._report, self._patient = report, patient
        self._has_xet = not any(is_on(each, "HF_HUB_DISABLE_XET") for each in (env, os.environ))
        self._prefers_xet = self._has_xet and is_on(env, "HF_XET_HIGH_PERFORMANCE")
        self._listing_timeout = _seconds(env, "HF_HUB_ETAG_TIMEOUT", at_most=60)
        self._download_timeout = _seconds(env, "HF_HUB_DOWNLOAD_TIMEOUT", at_most=600)
        endpoint = env.get("HF_ENDPOINT", "").strip().rstrip("/") or None
        self._api = HfApi(endpoint=endpoint, token=self._token or False, library_name="sparkserve")
        self._headers = build_hf_headers(token=self._token or False, library_name="sparkserve")

    def listing(self, revision: str | None) -> Manifest:
        name = revision or DEFAULT_BRANCH
        ask = partial(self._api.model_info, self._repo, revision=name, timeout=self._listing_timeout)
        with self._explained(name):
            try:
                commit = self._retrying(ask).sha or ""
                if not COMMIT.fullmatch(commit) or (COMMIT.fullmatch(name) and commit != name):
                    raise ValueError(f"it gave {commit[:80]!r} as the commit of {name}")
                files = tuple(map(self._entry, self._tree(commit)))
            except (ValueError, KeyError, TypeError) as problem:
                raise self._bad_answer(problem) from problem
        return Manifest(self._repo, commit, files)

    def _tree(self, commit: str) -> Iterator[RepoFile]:
        """The files, page by page. The library's `list_repo_tree` takes no deadline."""
        url: str | None = f"{self._api.endpoint}/api/models/{quote(self._repo)}/tree/{commit}?recursive=true"
        while url:
            page = self._retrying(partial(self._get, url))
            files = (item for item in page.json() if item["type"] == "file")
            yield from (RepoFile(**item) for item in files)  # type: ignore[no-untyped-call]
            url = page.links.get("next", {}).get("url")

    def _get(self, url: str) -> httpx2.Response:
        response = get_session().get(url, headers=self._headers, timeout=self._listing_timeout)
        hf_raise_for_status(response)
        return response

    def require_route(self, entry: FileEntry) -> None:
        """Refuse a file that cannot be fetched with these settings."""
        if entry.size > constants.MAX_HTTP_DOWNLOAD_SIZE and not self._has_xet:
            raise refuse(
                "xet-needed",
                f"{entry.path} of {self._repo} has {format_size(entry.size)}. The Hub sends such a file only "
                "through Xet, and HF_HUB_DISABLE_XET is set",
                "Remove HF_HUB_DISABLE_XET from .env and the shell.",
            )

    def download(self, commit: str, entry: FileEntry, target: Path, advance: Advance) -> None:
        """Completes `target`, keeping the bytes that it already has.

        `hf_hub_download` discards a partial file, so it is used only for Xet.
        """
        self.require_route(entry)
        arrived = 0

        def count(amount: int) -> None:
            nonlocal arrived
            arrived += amount
            advance(amount)

        def attempt() -> None:
            if self._prefers_xet or entry.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
                count(-arrived)
                fetch = partial(self._api.hf_hub_download, self._repo, entry.path, revision=commit)
                fetch_whole(fetch, target, count)
            else:
                self._resume(commit, entry, target, count)

        with self._explained(commit):
            self._retrying(attempt, lambda: arrived)

    def _resume(self, commit: str, entry: FileEntry, target: Path, advance: Advance) -> None:
        """Write bytes as they arrive. The library holds back 10 MB, which a dropped connection loses."""
        url = hf_hub_url(self._repo, entry.path, revision=commit, endpoint=self._api.endpoint)
        with target.open("ab") as file:
            if (start := file.tell()) == entry.size:
                return
            headers = {**self._headers, "Accept-Encoding": "identity"}
            if start:
                headers["Range"] = f"bytes={start}-"
            with get_session().stream(
                "GET", url, headers=headers, timeout=self._download_timeout
            ) as response:
                if not response.is_success:
                    response.read()
                    hf_raise_for_status(response)
                if start and response.status_code != HTTPStatus.PARTIAL_CONTENT:
                    file.truncate(file.seek(0))
                    advance(-start)
                for chunk in response.iter_bytes():
                    advance(file.write(chunk))
                    file.flush()  # Ctrl-C does not wait for this thread.
                    if file.tell() > entry.size:
                        return  # Not the listed file, as its hash will show.
                if file.tell() < entry.size and "Content-Length" not in response.headers:
                    raise retry.Interrupted(f"{entry.path} ended after {file.tell()} of {entry.size} bytes")
            os.fsync(file.fileno())

    def _retrying(self, call: Callable[[], _Result], reached: Callable[[], int] = lambda: 0) -> _Result:
        return retry.retrying(call, retry.POLICY if self._patient else retry.ONCE, self._report, reached)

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
            raise self._unreachable(problem) from problem
        except (
            httpx2.HTTPError,
            httpx2.InvalidURL,
            errors.OfflineModeIsEnabled,
            retry.Interrupted,
        ) as problem:
            raise self._unreachable(problem) from problem

    def _no_access(self, reason: str) -> Refusal:
        token = "the token that was sent gives no access" if self._token else "no token was found"
        return refuse(
            "model-inaccessible",
            f"{self._repo} {reason}, and {token}",
            f"Check the name, accept any terms at https://huggingface.co/{self._repo}, "
            "and set HF_TOKEN in .env to a token of that account.",
        )

    def _unreachable(self, problem: Exception) -> Refusal:
        message = f"{self._repo} could not be fetched from the Hub ({retry.describe(problem)})"
        fix = "Check the network, any proxy and HF_ENDPOINT, then try again: the download will resume."
        if retry.describe(problem) == f"HTTP {HTTPStatus.TOO_MANY_REQUESTS.value}":
            fix = (
                "The Hub limits requests. Set HF_TOKEN in .env, or try again later: the download will resume."
            )
        return refuse("hub-unreachable", message, fix)

    def _bad_answer(self, problem: Exception) -> Refusal:
        return refuse(
            "hub-bad-answer",
            f"The Hub's listing of {self._repo} cannot be used: {problem}",
            "Check that HF_ENDPOINT, if set, is a Hugging Face mirror, and that no proxy answers for it.",
        )


def _seconds(env: Mapping[str, str], name: str, *, at_most: int) -> int:
    """Read a deadline. Other tools are given a huge one to mean none, and here every call has one."""
    text = env.get(name, str(_TIMEOUT_SECONDS)).strip()
    if not (text.isdecimal() and len(text) < 20 and int(text)):
        raise refuse("bad-setting", f"{name}={text[:80]} is not a time", "Give whole seconds, such as 30.")
    return min(int(text), at_most)
