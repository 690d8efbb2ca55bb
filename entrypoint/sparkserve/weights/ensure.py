"""Makes sure that a model's weights are in the cache, whole, at the right commit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from sparkserve.base.console import Say, format_size, say
from sparkserve.base.findings import Finding, Refusal, error, has_errors, refuse, warning
from sparkserve.weights.access import permission_explained, require_writable
from sparkserve.weights.cache import RepoCache
from sparkserve.weights.files import has_tokenizer, is_document, is_weight, name_some
from sparkserve.weights.manifest import FileEntry, Manifest
from sparkserve.weights.part import description_of, wanted_files
from sparkserve.weights.source import Snapshot, Weights, hub_cache, is_offline
from sparkserve.weights.verify import survey

if TYPE_CHECKING:
    from sparkserve.weights.hub import Hub


def cached_snapshot(weights: Weights, env: Mapping[str, str]) -> Snapshot | None:
    """The snapshot, if all that serving needs is present. Hashes, writes and fetches nothing."""
    cache = RepoCache(hub_cache(env), weights.repo)
    with permission_explained(cache, env):
        manifest = _cached_manifest(cache, weights)
        if manifest is None:
            return None
        folder = cache.snapshot(manifest.commit)
        try:
            wanted = wanted_files(manifest, weights, folder)
        except Refusal:
            return None  # a part without a usable index, which `ensure_weights` fetches or explains
        needed = [entry for entry in wanted.files if not is_document(entry.path)]
        whole = needed and all((folder / entry.path).is_file() for entry in needed)
    return Snapshot(weights.repo, manifest.commit, folder) if whole else None


def check_cache(wanted: Sequence[Weights], env: Mapping[str, str]) -> None:
    """Refuse a cache that this user cannot read, or cannot write the missing weights to. Writes nothing."""
    for weights in wanted:
        if not weights.optional and cached_snapshot(weights, env) is None and not is_offline(env):
            with permission_explained(cache := RepoCache(hub_cache(env), weights.repo), env):
                require_writable(cache)


def why_left_out(weights: Weights, env: Mapping[str, str], report: Say = say) -> Finding | None:
    """The warning that a start does without these weights, if they are optional and cannot be had now.

    Asks the Hub once, and only if they are not cached. Writes nothing.
    """
    cache = RepoCache(hub_cache(env), weights.repo)
    try:
        if not weights.optional or cached_snapshot(weights, env):
            return None
        hub = _hub(cache, env, "the weights", report, patient=False)
        with permission_explained(cache, env):
            require_writable(cache)
            from sparkserve.weights.fetch import check_room

            check_room(cache, (weights.size or 0) - cache.stored_bytes())
        hub.listing(cache.known_commit(weights.revision) or weights.revision)
    except Refusal as refusal:
        reason = refusal.findings[0]
        return warning(
            "drafter-left-out", f"Serving without the drafter, more slowly: {reason.message}", reason.fix
        )
    return None


def ensure_weights(
    weights: Weights,
    env: Mapping[str, str],
    *,
    repair: bool = False,
    rehash: bool = False,
    refresh: bool = False,
    update: bool = False,
    report: Say = say,
) -> Snapshot:
    """Downloads what is missing and verifies the rest. With everything cached, it opens no connection.

    A damaged file is refused, or with `repair` fetched again. `rehash` also hashes files that seem unchanged.
    `refresh` asks the Hub for the listing of a snapshot that another tool left without one. `update` resolves
    a branch or tag anew instead of holding to the recorded commit.
    """
    cache = RepoCache(hub_cache(env), weights.repo)
    findings: list[Finding] = []
    with permission_explained(cache, env):
        manifest = _manifest(cache, weights, env, findings, report, refresh=refresh, update=update).without(
            weights.exclude
        )
        if not any(is_weight(entry.path) for entry in manifest.files):
            raise refuse(
                "no-weights",
                f"{weights.repo} has no weight files at {manifest.commit}, excluded ones aside",
                "Check the recipe's repository, revision and exclusions.",
            )
        # A first download is held from its start, so that it resumes even if the branch moves. An update
        # is held once it is whole, so that the old commit keeps serving until then.
        if not update:
            _hold(cache, weights, manifest.commit, findings, report, afresh=False)
        complete = partial(
            _complete, cache, env=env, findings=findings, report=report, repair=repair, rehash=rehash
        )
        if weights.tensors:
            complete(description_of(manifest))
        complete(wanted_files(manifest, weights, cache.snapshot(manifest.commit)))
        if update:
            _hold(cache, weights, manifest.commit, findings, report, afresh=True)
    return Snapshot(
        weights.repo, manifest.commit, cache.snapshot(manifest.commit), tuple(dict.fromkeys(findings))
    )


def _cached_manifest(cache: RepoCache, weights: Weights) -> Manifest | None:
    commit = cache.known_commit(weights.revision)
    return cache.manifest(commit, weights.tensors) if commit else None


def _manifest(
    cache: RepoCache,
    weights: Weights,
    env: Mapping[str, str],
    findings: list[Finding],
    report: Say,
    *,
    refresh: bool,
    update: bool,
) -> Manifest:
    cached = None if update else _cached_manifest(cache, weights)
    # A snapshot without a tokenizer is a drafter's, or an interrupted download. Only the Hub knows which.
    if cached and (cached.listed or (not refresh and has_tokenizer([entry.path for entry in cached.files]))):
        return cached
    size = f" ({format_size(weights.size)})" if weights.size else ""
    revision = weights.revision if update else cache.known_commit(weights.revision) or weights.revision
    try:
        listing = _hub(cache, env, f"a whole snapshot{size}", report, patient=cached is None).listing(
            revision
        )
    except Refusal as refusal:
        if cached is None:
            raise
        if not is_offline(env):
            reason = refusal.findings[0]
            findings.append(warning(reason.code, f"Using the cached files: {reason.message}", reason.fix))
        return cached
    with _recording(cache, findings):
        cache.save_manifest(listing)
    return listing


def _complete(
    cache: RepoCache,
    manifest: Manifest,
    env: Mapping[str, str],
    findings: list[Finding],
    report: Say,
    *,
    repair: bool,
    rehash: bool,
) -> None:
    state = survey(cache, manifest, report, rehash=rehash)
    with _recording(cache, findings):
        cache.save_verified(state.stamps, state.withdrawn)
    findings += _unverifiable(manifest)
    repairing = repair and manifest.listed and not is_offline(env)
    if not repairing:
        findings += [_damage(cache, manifest, entry, problem) for entry, problem in state.damaged.items()]
    wanted = [*state.missing, *state.damaged] if repairing else state.missing
    essential = [entry.path for entry in wanted if not is_document(entry.path)]
    if has_errors(findings):
        raise Refusal(*findings)
    if not wanted or not (essential or repairing):
        return
    if repairing:
        for entry, problem in state.damaged.items():
            report(f"Repairing {entry.path}, which {problem}.")
    try:
        hub = _hub(cache, env, name_some(essential), report, patient=bool(essential))
        _fetch(cache, hub, manifest, wanted, findings, report)
    except Refusal as refusal:
        if essential:
            raise Refusal(*findings, *refusal.findings) from refusal
        findings += [warning(found.code, found.message, found.fix) for found in refusal.findings]
    if has_errors(findings):
        raise Refusal(*findings)


def _fetch(
    cache: RepoCache,
    hub: "Hub",
    manifest: Manifest,
    entries: Sequence[FileEntry],
    findings: list[Finding],
    report: Say,
) -> None:
    from sparkserve.weights.fetch import fetch

    for entry in fetch(cache, hub, manifest.commit, entries, report):
        finding = warning if is_document(entry.path) else error
        findings.append(
            finding(
                "download-corrupt",
                f"{entry.path} of {cache.repo} arrived twice without the Hub's hash {entry.digest}",
                "Look for a proxy or mirror (HF_ENDPOINT) that serves a stale copy, then download again.",
            )
        )


def _hub(cache: RepoCache, env: Mapping[str, str], lacking: str, report: Say, *, patient: bool) -> "Hub":
    if is_offline(env):
        raise refuse(
            "weights-missing",
            f"The cache {cache.folder.parent} lacks {lacking} of {cache.repo}, and HF_HUB_OFFLINE is set",
            "Unset HF_HUB_OFFLINE and run `sparkserve download RECIPE`, or set HF_HOME to another cache.",
        )
    # Importing huggingface_hub takes longer than all the rest of a start from the cache.
    from sparkserve.weights.hub import Hub

    return Hub(cache.repo, env, report=report, patient=patient)


def _hold(
    cache: RepoCache, weights: Weights, commit: str, findings: list[Finding], report: Say, *, afresh: bool
) -> None:
    with _recording(cache, findings):
        if cache.hold(weights.revision, commit, afresh=afresh):
            report(f"{weights.repo} is not pinned to a commit; later starts will hold to {commit}.")


def _damage(cache: RepoCache, manifest: Manifest, entry: FileEntry, problem: str) -> Finding:
    message = f"{cache.snapshot(manifest.commit) / entry.path} {problem}"
    fix = "Run `sparkserve download RECIPE` while online; it fetches only this file again."
    if is_document(entry.path):
        return warning("document-changed", message, f"Serving does not depend on it. {fix}")
    if not is_weight(entry.path):
        fix += " To serve an edited checkpoint, copy the folder with `cp -rL` and set MODEL_PATH to the copy."
    return error("weights-damaged", message, fix)


def _unverifiable(manifest: Manifest) -> list[Finding]:
    names = [entry.path for entry in manifest.files if entry.digest is None and not is_document(entry.path)]
    if not names:
        return []
    message = f"The cache records no hashes for {name_some(names)} of {manifest.repo}, so they are unverified"
    return [warning("weights-unverified", message, "Run `sparkserve download RECIPE` once while online.")]


@contextmanager
def _recording(cache: RepoCache, findings: list[Finding]) -> Iterator[None]:
    """Turn a failure to write our records into a warning.

    Weights that are whole can be served even where nothing can be written.
    """
    try:
        yield
    except OSError as problem:
        finding = warning(
            "weights-unrecorded",
            f"The commit and hashes of {cache.repo} cannot be recorded: {problem.strerror}",
            f"Make {cache.folder} writable, and check the free disk space.",
        )
        if finding not in findings:
            findings.append(finding)
