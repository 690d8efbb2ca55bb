class EngramDiskError(RuntimeError):
    """The tables cannot be served. It stops the engine."""

    def __str__(self) -> str:
        return f"engram-disk: {super().__str__()}"
