"""What one launch mounts, beyond the folders that `compose.yaml` gives every container."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from sparkserve.base.paths import working_folder
from sparkserve.plan.launch import Launch, NodePlan, flag_value
from sparkserve.protocol import user
from sparkserve.protocol.other_image import EUGRS_HF_HOME

_FILE_FLAGS = (
    *("--chat-template", "--tool-parser-plugin", "--reasoning-parser-plugin"),
    *("--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs"),
)

Mount = dict[str, Any]


def model_folder(launch: Launch) -> str | None:
    """The host's folder to mount under the same name. None where the container finds the model otherwise."""
    model = launch.nodes[0].argv[2]
    if launch.settings.MODEL_PATH or not model.startswith("/"):
        return launch.settings.MODEL_PATH
    in_cache = any(PurePosixPath(model).is_relative_to(home) for home in (EUGRS_HF_HOME, user.HF_HOME))
    mounted = any(volume.holds(model) for volume in launch.container.volumes)
    in_image = launch.recipe.needs_container and not os.path.isdir(model)
    return None if in_cache or mounted or in_image else model


def flag_files(launch: Launch, node: NodePlan) -> dict[Path, str]:
    """The head's files that flags name, each with its name in the flag."""
    names = filter(None, (flag_value(node.argv, flag) for flag in _FILE_FLAGS))
    mounted = launch.container.volumes
    return {
        working_folder() / name: name
        for name in names
        if os.path.isfile(working_folder() / name) and not any(volume.holds(name) for volume in mounted)
    }


def mounts(
    launch: Launch, node: NodePlan, workdir: str, hf_home: Path, copies: Mapping[Path, Path], *, local: bool
) -> list[Mount]:
    """List a node's mounts. `copies` says where another machine has its copies of the `flag_files`."""
    found: list[Mount] = [{"type": "tmpfs", "target": str(user.PROJECT)}]
    for file, name in flag_files(launch, node).items():
        if source := file if local else copies.get(file):
            found.append(_bind(source, os.path.normpath(PurePosixPath(workdir, name)), read_only=True))
    if any(EUGRS_HF_HOME in text for text in (*node.argv, *node.env.values())):
        if not launch.recipe.needs_container:  # our image's /root is closed to the user
            found.append({"type": "tmpfs", "target": "/root", "tmpfs": {"mode": 0o755}})
        found.append(_bind(hf_home, EUGRS_HF_HOME))
    for target in launch.recipe.image.folders if launch.recipe.image else ():
        kept = hf_home / "sparkserve" / launch.name / target.lstrip("/")
        if local:
            kept.mkdir(parents=True, exist_ok=True)  # Docker would make it for root
        found.append(_bind(kept, target))
    if not launch.container.keep_compile_cache:
        found.append({"type": "volume", "target": str(user.COMPILE_CACHE)})
    for volume in launch.container.volumes:
        kind = "bind" if volume.source.startswith("/") else "volume"
        found.append(
            {"type": kind, "source": volume.source, "target": volume.target, "read_only": volume.read_only}
        )
    return list({mount["target"]: mount for mount in found}.values())


def with_colons(hf_home: Path, hub_cache: Path, state: Path) -> list[Mount]:
    """Mount anew the folders of `compose.yaml` that have a colon in their names.

    Docker refuses such a name for a folder that it is allowed to create.
    """
    folders = {user.HF_HOME: hf_home, user.HF_HOME / "hub": hub_cache, user.STATE: state}
    return [_bind(source, str(target)) for target, source in folders.items() if ":" in str(source)]


def _bind(source: Path, target: str, *, read_only: bool = False) -> Mount:
    mount = {"type": "bind", "source": str(source), "target": target, "read_only": read_only}
    return {**mount, "bind": {"create_host_path": False}} if ":" in str(source) else mount
