"""The container's health check: `python -m sparkserve.container.health`.

It does not return during the first boot. Docker therefore says `starting` for as long as a boot takes, and
`unhealthy` as soon as one fails. A long start period could do only the first.
"""

import time
from pathlib import Path

from sparkserve.base.findings import Refusal
from sparkserve.protocol.state import health_check, read_state
from sparkserve.protocol.user import RUN

STATE_LINK = RUN / "state"
"""The entrypoint links its state folder here once it has accepted its settings, or has chosen to hold."""

_SUPERVISOR_PATIENCE = 60


def _settled(folder: Path, waited: float) -> bool:
    try:
        state = read_state(folder)
    except (Refusal, OSError):
        return True  # the health check says what is wrong
    if state is None or not state.alive:
        return waited > _SUPERVISOR_PATIENCE
    return state.status != "starting"


def main(folder: Path = STATE_LINK) -> int:
    began = time.monotonic()
    while not _settled(folder, time.monotonic() - began):
        time.sleep(1)
    return health_check(folder)


if __name__ == "__main__":
    raise SystemExit(main())
