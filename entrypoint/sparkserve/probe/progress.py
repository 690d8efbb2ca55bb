"""What a probe tells whoever is watching."""

from sparkserve.probe.reply import Reply


class Progress:
    """Tells nobody. The command line overrides it."""

    def begin(self, total: int) -> None:
        """`advance` will be called that many times."""

    def step(self, label: str) -> None:
        """Something new is under way."""

    def watch(self, reply: Reply) -> None:
        """A request of the current step has left, and `reply` fills as its answer arrives."""

    def advance(self) -> None:
        """One more part is done."""
