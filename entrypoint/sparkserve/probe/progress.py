"""What a probe tells whoever is watching."""

from sparkserve.probe.reply import Reply


class Progress:
    """Is told how a probe advances, and shows nothing. The command line overrides it."""

    def begin(self, total: int) -> None:
        """Announce how many times `advance` will be called."""

    def step(self, label: str) -> None:
        """Announce that something new is under way."""

    def watch(self, reply: Reply) -> None:
        """Announce a request of the current step. `reply` fills as its answer arrives."""

    def advance(self) -> None:
        """Count one more part as done."""
