"""The supervisor's settings. Each is changed by its upper-case name in `.env`."""

from pydantic import BaseModel, ConfigDict, Field


class Supervision(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=str.upper,
        populate_by_name=True,
        allow_inf_nan=False,
        validate_default=True,  # 5400 and the 5400.0 that JSON brings back would hash as two launches
    )

    boot_timeout: float = Field(
        default=5400, gt=0, description="Seconds from starting the engine to being ready, at most."
    )
    hang_timeout: float = Field(
        default=600, gt=0, description="Seconds without any progress after which a server counts as hung."
    )
    probe_interval: float = Field(
        default=10, gt=0, le=3600, description="Seconds between checks of a running server."
    )
    max_restarts: int = Field(
        default=5, ge=0, description="Restarts in a row after which a crashing server stays down."
    )
    restart_delay: float = Field(
        default=5, ge=0, le=3600, description="Seconds before the first restart. Each further one doubles it."
    )
    stable_after: float = Field(
        default=3600, gt=0, description="Seconds of serving after which earlier restarts no longer count."
    )
    stop_timeout: float = Field(
        default=8, ge=0, description="Seconds that the engine gets to exit before it is killed."
    )
    memory_guard_mib: int = Field(
        default=512,
        ge=0,
        description="Stop the engine when the host has fewer MiB available. 0 turns this off.",
    )
    memory_guard_seconds: float = Field(
        default=3, ge=0, description="Seconds that memory must stay low before the guard acts."
    )
    memory_check: bool = Field(
        default=True, description="Before each boot, check that the weights fit the free memory."
    )
    host_reserve_gib: float = Field(
        default=4, ge=0, description="GiB that the host keeps. The memory share is lowered to leave them."
    )
    warm_up_requests: bool = Field(
        default=True, description="Run each shape of request once before reporting ready. GPU recipes only."
    )
    boot_log_mib: int = Field(default=32, ge=1, le=1024, description="Size limit of one boot's log, in MiB.")
    peer_timeout: float = Field(
        default=900, gt=0, description="Seconds that a rank waits for the others before it reports failure."
    )
    peer_silence: float = Field(
        default=20, gt=0, description="Seconds without word from another rank after which it counts as lost."
    )
