"""One node's part of a launch: what the launcher hands to the entrypoint."""

import hashlib
import json
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from sparkserve.base.findings import refuse
from sparkserve.plan.container_options import ContainerOptions
from sparkserve.plan.launch import Launch, NodePlan
from sparkserve.recipes.schema import Recipe
from sparkserve.recipes.warmup import XQA
from sparkserve.settings.supervision import Supervision

SPEC_VARIABLE = "SPARKSERVE_ORDER"
_MAX_BYTES = 120_000  # Linux passes at most 128 KiB in one variable
_LATER_SETTINGS = {"memory_check", "host_reserve_gib", "warm_up_requests"}
"""At their defaults they are no part of an identity, which an image without them must arrive at too."""


class NodeSpec(BaseModel):
    """It holds no secret. The engine's variables travel beside it, as the process's own."""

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
    xqa_warmup: tuple[str, ...] = ()
    """Only while encoded. An older image ignores this field, and would refuse these names in the recipe."""
    needs_ptx: bool = True
    """The recipe's. It travels here, where an older image ignores it; in the recipe it would be refused."""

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
            needs_ptx=launch.recipe.needs_ptx,
        )

    @classmethod
    def decode(cls, text: str) -> "NodeSpec":
        try:
            order = cls.model_validate_json(text)
        except ValidationError as invalid:
            problem = invalid.errors()[0]
            raise refuse(
                "bad-order",
                f"this image cannot read the launcher's {SPEC_VARIABLE}: {problem['loc']}: {problem['msg']}",
                "The launcher and the image are of different versions. Run `sparkserve image build`.",
            ) from None
        return order._with_warmup([*order.recipe.warmup, *order.xqa_warmup], ())

    def _with_warmup(self, in_recipe: list[str], apart: tuple[str, ...]) -> "NodeSpec":
        recipe = self.recipe.model_copy(update={"warmup": in_recipe})
        return self.model_copy(update={"recipe": recipe, "xqa_warmup": apart})

    def encode(self) -> str:
        xqa = tuple(filter(XQA.fullmatch, self.recipe.warmup))
        sent = self._with_warmup([name for name in self.recipe.warmup if name not in xqa], xqa)
        # Leaving defaults out lets an older image, after a rollback, read a newer launcher's order.
        text = sent.model_dump_json(exclude_defaults=True, exclude={"recipe": {"needs_ptx"}})
        if len(text.encode()) > _MAX_BYTES:
            message = f"{self.name} and its command are over {_MAX_BYTES // 1000} kB"
            raise refuse("order-too-large", message, "Move long text, such as a chat template, into a file.")
        return text

    def identity(self, env: Mapping[str, str]) -> str:
        """Equal for two starts of the same server. How the weights are downloaded plays no part."""
        download = ("HF_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
        engine = {name: env.get(name) for name in self.variables if not name.upper().startswith(download)}
        unchanged = Supervision.model_fields.keys() - self.supervision.model_dump(exclude_defaults=True)
        parts = [
            self.argv,
            engine,
            self.supervision.model_dump(exclude=_LATER_SETTINGS & unchanged),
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
