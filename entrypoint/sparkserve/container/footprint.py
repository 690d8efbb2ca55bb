"""The weights that this node's engine will hold in memory."""

from collections.abc import Mapping

from sparkserve.models import footprint
from sparkserve.protocol.spec import NodeSpec


def node_weights(order: NodeSpec, env: Mapping[str, str]) -> int | None:
    """The bytes of weights that this node keeps in memory, or None where nothing tells yet."""
    return footprint.node_weights(order.recipe, order.argv, len(order.nodes), env)
