class EngramDiskError(RuntimeError):
    """The tables cannot be served. Nothing catches this, so it stops the engine."""

    def __str__(self) -> str:
        return f"engram-disk: {super().__str__()}"
