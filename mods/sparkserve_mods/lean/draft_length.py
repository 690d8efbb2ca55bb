"""Chooses how many drafted tokens to verify, from how many of a request's have been accepted."""

from collections.abc import Sequence
from dataclasses import dataclass

# A step's cost is counted in experts read from each layer. docs/speed.md derives these from its bytes.
_FIXED_COST = 32
_FIRST_ROW, _FURTHER_ROW = 6, 3.2
_EXPERTS = 256

_MEMORY = 0.95
"""What remains of an observation after a step: about the last twenty count."""


@dataclass
class Acceptance:
    """A request's recent drafted tokens. It starts out hopeful, so that its first drafts are whole."""

    accepted: float = 9.0
    refused: float = 1.0

    def observe(self, drafted: int, accepted: int) -> None:
        """Count one step. The tokens after a refusal were never judged, and say nothing."""
        self.accepted = _MEMORY * self.accepted + accepted
        self.refused = _MEMORY * self.refused + (accepted < drafted)

    def expected_tokens(self, length: int) -> float:
        """Of a step that verifies `length` drafted tokens."""
        rate = self.accepted / (self.accepted + self.refused)
        return sum(rate**position for position in range(length + 1))


def step_cost(requests: int, length: int) -> float:
    """Neighbouring tokens share many experts. Requests share them only by chance."""
    own = _FIRST_ROW + _FURTHER_ROW * length
    return _FIXED_COST + _EXPERTS * (1 - (1 - own / _EXPERTS) ** requests)


def best_length(batch: Sequence[Acceptance], longest: int) -> int:
    """The length that gives the most tokens for their cost.

    A batch has one length, because CUDA graphs need that. It is never 0, so acceptance stays known.
    """

    def speed(length: int) -> float:
        return sum(request.expected_tokens(length) for request in batch) / step_cost(len(batch), length)

    return max(range(1, longest + 1), key=speed)
