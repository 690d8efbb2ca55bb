"""Decide which models must stop so that another fits the memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from sparkserve.base.console import format_size
from sparkserve.base.findings import refuse


@dataclass(frozen=True)
class Tenant:
    """A server that holds memory."""

    name: str
    size: int | None
    """Its estimated bytes, where there is an estimate."""
    may_be_stopped: bool
    busy: bool = False
    draining: bool = False
    last_used: float = 0.0


def to_stop(name: str, need: int | None, tenants: Sequence[Tenant], budget: int, free: int) -> list[str]:
    """Name the servers to stop for a model of `need` bytes, or refuse if no choice would do.

    The estimates must fit `budget`, and the model should fit the `free` bytes that were measured. Idle
    servers go before busy ones, and the one that was used longest ago goes first.
    """
    fixed = [tenant for tenant in tenants if not tenant.may_be_stopped]
    candidates = sorted(
        (tenant for tenant in tenants if tenant.may_be_stopped),
        key=lambda tenant: (tenant.busy, not tenant.draining, tenant.last_used),
    )
    if need is None:
        return [tenant.name for tenant in candidates]
    held = sum(tenant.size or 0 for tenant in fixed)
    # A model that is alone is left to the supervisor, which can lower its share.
    if held and need + held > budget:
        holders = ", ".join(f"{each.name} ({format_size(each.size)})" for each in fixed if each.size)
        raise refuse(
            "no-room",
            f"{name} needs {format_size(need)} of the {format_size(budget)} that models may take, "
            f"and the gateway may not stop {holders}",
            "Stop one of those, or lower its GPU_MEMORY_UTILIZATION. The gateway stops only the recipes that "
            "it lists, and none that --keep names.",
        )

    def fits_without(leaving: Sequence[Tenant]) -> bool:
        staying = [tenant.size for tenant in candidates if tenant not in leaving]
        freed = sum(budget if tenant.size is None else tenant.size for tenant in leaving)
        return (
            None not in staying
            and need + held + sum(filter(None, staying)) <= budget
            and need <= free + freed
        )

    # From the last to go: spare each one that the others make needless.
    leaving = list(candidates)
    for tenant in reversed(candidates):
        if fits_without(fewer := [each for each in leaving if each is not tenant]):
            leaving = fewer
    return [tenant.name for tenant in leaving]
