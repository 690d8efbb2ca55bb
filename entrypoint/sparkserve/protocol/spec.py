"""One node's part of a launch: what the launcher hands to the entrypoint."""

import hashlib
import json
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sparkserve.base.entries import clip
from sparkserve.base.findings import refuse
from sparkserve.plan.container_options import ContainerOptions
from sparkserve.plan.launch import Launch, NodePlan
from sparkserve.protocol.first_release import FIRST_SUPERVISION, Addition, split, with_addition
from sparkserve.recipes.schema import Recipe
from sparkserve.recipes.warmup import check_modules
from sparkserve.settings.supervision import Supervision

SPEC_VARIABLE = "SPARKSERVE_ORDER"
_MAX_BYTES = 120_000  # Linux passes at most 128 KiB in one variable


class _Additions(BaseModel):
    """The field of an encoded spec that holds what the first release cannot read."""

    additions: list[Addition] = []


class NodeSpec(BaseModel):
    """What one node is to run. It holds no secret: the engine's variables travel beside it."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    name: str
    recipe: Recipe
    supervision: Supervision
    argv: tuple[str, ...]
    command: tuple[str, ...] = ()
    variables: tuple[str, ...]
    """The names of the plan's variables."""
    host: str
    port: int
    url: str
    rank: int
    nodes: tuple[str, ...]
    allow_empty: str | None
    launch_id: str
    surroundings: str = ""
    """A hash of the image and the container's options, where they are not the usual ones."""
    ignored: tuple[str, ...] = Field(default=(), exclude=True)
    """What a newer launcher sent that this image does not know."""

    @classmethod
    def of(cls, launch: Launch, node: NodePlan, launch_id: str = "") -> "NodeSpec":
        return cls(
            name=launch.name,
            recipe=launch.recipe,
            supervision=launch.supervision,
            argv=node.argv,
            command=node.command,
            variables=tuple(node.env),
            host=launch.listen[0],
            port=launch.listen[1],
            url=launch.url,
            rank=node.rank,
            nodes=tuple(other.address for other in launch.nodes),
            allow_empty=launch.settings.ALLOW_EMPTY_ENV,
            launch_id=launch_id,
            surroundings=_surroundings(launch),
        )

    @classmethod
    def decode(cls, text: str) -> "NodeSpec":
        """Read an encoded spec, with each of its additions that this image understands."""
        try:
            spec = cls.model_validate_json(text)
            additions = _Additions.model_validate_json(text).additions
        except ValidationError as invalid:
            problem = invalid.errors()[0]
            raise refuse(
                "bad-order",
                f"this image cannot read the launcher's {SPEC_VARIABLE}: {problem['loc']}: {problem['msg']}",
                "The launcher and the image are of different versions. Run `sparkserve image build`.",
            ) from None
        ignored = []
        for addition in additions:
            if fuller := spec._with(addition):
                spec = fuller
            else:
                place = ".".join(step for step in addition.path if isinstance(step, str))
                ignored.append(f"{place} ({clip(json.dumps(addition.value), 60)})")
        return spec.model_copy(update={"ignored": tuple(ignored)})

    def _with(self, addition: Addition) -> "NodeSpec | None":
        """Return this spec with the addition, or None if this image does not understand it."""
        try:
            fuller = self.model_validate(with_addition(self.model_dump(mode="json"), addition))
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
        added_modules = [name for name in fuller.recipe.warmup if name not in self.recipe.warmup]
        return None if check_modules(added_modules) else fuller

    def encode(self) -> str:
        """Write the spec so that every release's image can read it: see `first_release.py`."""
        fields, additions = split(self.model_dump(mode="json", exclude_defaults=True))
        text = json.dumps({**fields, "additions": additions}, ensure_ascii=False, separators=(",", ":"))
        if len(text.encode()) > _MAX_BYTES:
            message = f"{self.name} and its command are over {_MAX_BYTES // 1000} kB"
            raise refuse("order-too-large", message, "Move long text, such as a chat template, into a file.")
        return text

    def identity(self, env: Mapping[str, str]) -> str:
        """Return a hash that two starts of the same server share, however the weights are downloaded."""
        download = ("HF_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
        engine = {name: env.get(name) for name in self.variables if not name.upper().startswith(download)}
        # A later setting counts only once changed, so that an image without it arrives at the same hash.
        # The first release hashed its defaults as they are written: 5400, and not 5400.0.
        defaults = {name: Supervision.model_fields[name].default for name in FIRST_SUPERVISION}
        parts = [
            self.argv,
            engine,
            defaults | self.supervision.model_dump(exclude_defaults=True),
            self.nodes,
            self.command,
            self.surroundings,
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _surroundings(launch: Launch) -> str:
    if launch.engine_id is None and launch.container == ContainerOptions():
        return ""
    return hashlib.sha256(repr((launch.engine_id, launch.container)).encode()).hexdigest()[:16]


def spec_environment(launch: Launch, node: NodePlan, launch_id: str) -> dict[str, str]:
    """What the launcher sets for the entrypoint of one node."""
    return {**node.env, SPEC_VARIABLE: NodeSpec.of(launch, node, launch_id).encode()}


# Earlier names.
Order = NodeSpec
order_environment = spec_environment
ORDER_VARIABLE = SPEC_VARIABLE
