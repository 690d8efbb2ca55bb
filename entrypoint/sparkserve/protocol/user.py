"""A container starts as root only to become the calling user, so that every file it writes is theirs."""

import os
import re
from pathlib import Path

from sparkserve.base.findings import refuse

USER_VARIABLE = "SPARKSERVE_USER"

# As compose.yaml mounts them.
PROJECT = Path("/project")
HF_HOME = Path("/cache/huggingface")
COMPILE_CACHE = Path("/cache/compile")
STATE = Path("/state")
RUN = Path("/run/sparkserve")

_CACHE_ENTRY = re.compile(
    r"(?:models|datasets|spaces|kernels)--.+|\..+|tmp.*|version\w*\.txt|CACHEDIR\.TAG|token|stored_tokens"
    r"|hub|xet|blobs|modules|assets|datasets|transformers|accelerate|evaluate|metrics|sparkserve"
)


def in_our_container() -> bool:
    """Whether this is the container of compose.yaml.

    Native mode and a bare `docker run` keep their own user and folders.
    """
    return USER_VARIABLE in os.environ


def become_user() -> Path:
    """Switch to the calling user, and return their folder on the compile cache's volume."""
    uid, gid = _wanted(os.environ[USER_VARIABLE]) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    own = COMPILE_CACHE / str(uid)
    own.mkdir(exist_ok=True)
    if os.geteuid() == 0 and uid != 0:
        os.chown(own, uid, gid)
        os.chown(RUN, uid, gid)  # from a container's second start on, runc ignores this tmpfs's mode
        locks = HF_HOME / "hub/.locks"  # where the engine's own downloads write
        inner = [locks] if locks.is_dir() and not locks.is_symlink() else []
        for mount in (*inner, HF_HOME / "hub", HF_HOME, STATE):
            # Docker makes a missing folder for root, and root containers fill it. The files stay root's.
            info = mount.stat()
            shared = info.st_mode & 0o003 == 0o003 or (info.st_gid == gid and info.st_mode & 0o030 == 0o030)
            if info.st_uid == 0 and not shared and os.access(mount, os.W_OK) and _is_only_ours(mount):
                os.chown(mount, uid, gid)
        os.setgroups([group for group in os.getgroups() if group != 0])
        os.setgid(gid)
        os.setuid(uid)
    # The image has no account for this user, and torch asks for a name.
    os.environ.update(
        HOME=str(own), XDG_CACHE_HOME=str(own / ".cache"), USER="sparkserve", LOGNAME="sparkserve"
    )
    return own


def _is_only_ours(mount: Path) -> bool:
    """Whether the folder is empty or plainly a cache, and so not one like /data that has other uses."""
    names = set(os.listdir(mount))
    if mount == STATE:
        return not names
    return all(_CACHE_ENTRY.fullmatch(name) for name in names)


def _wanted(value: str) -> tuple[int, int]:
    if value == "owner":  # plain Compose cannot tell who called it
        owners = [(info.st_uid, info.st_gid) for info in map(os.stat, (HF_HOME, PROJECT))]
        return next((owner for owner in owners if owner[0] != 0), (0, 0))
    if not (ids := re.fullmatch(r"(\d{1,9}):(\d{1,9})", value)):
        raise refuse(
            "bad-setting", f"{USER_VARIABLE}={value} is not a user", "Give UID:GID, such as 1000:1000."
        )
    return int(ids[1]), int(ids[2])
