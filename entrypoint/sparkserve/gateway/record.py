"""The gateway's folder beside the servers' states: the lock that it holds, and where it listens."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel, ValidationError

from sparkserve.base.files import holding, is_held, write_atomically
from sparkserve.base.findings import refuse
from sparkserve.base.paths import state_root
from sparkserve.recipes.schema import Recipe

_STOP_PATIENCE = 60


class ListedModel(BaseModel, frozen=True):
    name: str
    context: int | None
    capabilities: tuple[str, ...]

    @classmethod
    def of(cls, name: str, context: int | None, recipe: Recipe) -> "ListedModel":
        """Describe a model. A recipe that states no capabilities, as other launchers' do, is for chat."""
        return cls(name=name, context=context, capabilities=tuple(recipe.capabilities) or ("chat",))


class GatewayRecord(BaseModel, frozen=True):
    format: Literal[1] = 1
    pid: int
    address: str
    port: int
    has_key: bool
    models: tuple[ListedModel, ...]


def gateway_folder() -> Path:
    """Return the folder. No recipe's name starts with a dot."""
    return state_root() / ".gateway"


def log_file() -> Path:
    return gateway_folder() / "gateway.log"


def _lock_file() -> Path:
    return gateway_folder() / "lock"


def _record_file() -> Path:
    return gateway_folder() / "record.json"


def refuse_a_second() -> None:
    """Refuse if a gateway runs: two would stop each other's models."""
    if is_held(_lock_file()):
        where = f" on port {record.port}" if (record := running_gateway()) else ""
        fix = "`sparkserve gateway --stop` ends it, and leaves its models serving."
        raise refuse("gateway-running", f"a gateway is already running{where}", fix)


@contextmanager
def sole_gateway() -> Iterator[None]:
    """Be this state folder's only gateway."""
    with ExitStack() as stack:
        stack.enter_context(holding(_lock_file(), refuse_a_second))
        stack.callback(_record_file().unlink, missing_ok=True)
        _record_file().unlink(missing_ok=True)
        yield


def announce(address: str, port: int, has_key: bool, models: tuple[ListedModel, ...]) -> None:
    record = GatewayRecord(pid=os.getpid(), address=address, port=port, has_key=has_key, models=models)
    write_atomically(_record_file(), record.model_dump_json(indent=1), sole_writer=True)


def running_gateway() -> GatewayRecord | None:
    """Return the record of the gateway that listens, if there is one."""
    try:
        return (
            GatewayRecord.model_validate_json(_record_file().read_bytes()) if is_held(_lock_file()) else None
        )
    except FileNotFoundError:
        return None
    except ValidationError as invalid:
        message = f"{_record_file()} is damaged: {invalid.errors()[0]['msg']}"
        raise refuse("state-corrupt", message, "End the gateway's process, and start it again.") from None


def stop_gateway() -> bool:
    """End the gateway, and return whether one ran."""
    if (record := running_gateway()) is None:
        return False
    with suppress(psutil.NoSuchProcess):
        psutil.Process(record.pid).terminate()
    deadline = time.monotonic() + _STOP_PATIENCE
    while is_held(_lock_file()):
        if time.monotonic() > deadline:
            message = f"the gateway has not ended in {_STOP_PATIENCE} s"
            raise refuse("stop-failed", message, f"Run `kill -9 {record.pid}`. Its models carry on.")
        time.sleep(0.05)
    return True
