"""The error that stops a boot. The supervisor knows it by its name and its first word."""


class PackedCacheError(ValueError):
    def __str__(self) -> str:
        return f"packed-kv: {self.args[0]}"
