"""Check a launch's weights on the host, as its container will, while the earlier server still runs."""

import os
from dataclasses import replace
from pathlib import Path

from sparkserve.base.findings import Finding, Refusal, error, has_errors
from sparkserve.base.paths import working_folder
from sparkserve.host.mounts import model_folder
from sparkserve.plan.launch import Launch, Plan
from sparkserve.protocol import user
from sparkserve.protocol.other_image import EUGRS_HF_HOME
from sparkserve.weights.as_launched import check_as_launched
from sparkserve.weights.ensure import cached_snapshot
from sparkserve.weights.files import is_document
from sparkserve.weights.needs import weights_of
from sparkserve.weights.preflight import check_checkpoint
from sparkserve.weights.source import hf_home


def check_local_model(launch: Launch) -> None:
    """Refuse a model in a folder of the user's that cannot load. The boot reports the warnings."""
    if (folder := _on_host(launch)) and not folder.is_file():  # a file is one GGUF
        _refuse_errors(_check_model(launch, folder))


def with_local_model_checked(plan: Plan) -> Plan:
    """Add to an accepted plan what a start would refuse in its model's folder.

    The size is left out: a start weighs it against this machine's memory, and a plan is for a Spark's.
    """
    try:
        if plan.launch and plan.ok:
            check_local_model(plan.launch)
    except Refusal as refusal:
        found = (finding for finding in refusal.findings if finding.code != "weights-too-large")
        return replace(plan, findings=tuple(dict.fromkeys((*plan.findings, *found))))
    return plan


def check_downloads(launch: Launch) -> None:
    """Refuse a downloaded model or drafter that cannot load."""
    argv, findings = launch.nodes[0].argv, []
    for weights in weights_of(launch.recipe, argv):
        if snapshot := cached_snapshot(weights, launch.host_env):
            is_model = weights.repo == argv[2]
            findings += (
                _check_model(launch, snapshot.folder)
                if is_model
                else check_checkpoint(snapshot.folder, part=weights.tensors)
            )
    _refuse_errors(findings)


def check_links(launch: Launch) -> None:
    """Refuse a model folder with links that work here and that a container could not follow."""
    folder = model_folder(launch)
    more_mounts = launch.container.volumes or any(working_folder().glob("compose.override.y*ml"))
    if more_mounts or not (folder and os.path.isdir(folder)):
        return
    for path in sorted(Path(folder).iterdir()):
        if not is_document(path.name) and not path.resolve().is_relative_to(Path(folder).resolve()):
            message = f"{path} is a link to {path.resolve()}, which the container cannot see"
            fix = f"Copy the folder without links (`cp -rL`), or mount {path.resolve().parent} too, with -v."
            raise Refusal(error("checkpoint-damaged", message, fix))


def _check_model(launch: Launch, folder: Path) -> list[Finding]:
    return check_as_launched(folder, launch.recipe, launch.nodes[0].argv, len(launch.nodes))


def _on_host(launch: Launch) -> Path | None:
    """Find the host's name for the model's folder. None for a repository, or one that only Docker has."""
    if folder := model_folder(launch):
        return Path(folder)
    model = Path(launch.nodes[0].argv[2])
    mounts = {Path(home): str(hf_home(launch.host_env)) for home in (EUGRS_HF_HOME, user.HF_HOME)}
    mounts |= {Path(volume.target): volume.source for volume in launch.container.volumes}
    for target in (model, *model.parents):
        if source := mounts.get(target):
            folder_here = Path(source, model.relative_to(target))
            return folder_here if source.startswith("/") and folder_here.exists() else None
    return None


def _refuse_errors(findings: list[Finding]) -> None:
    if has_errors(findings):
        raise Refusal(*findings)
