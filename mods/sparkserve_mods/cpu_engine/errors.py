"""What the CPU engine says about a feature that it lacks."""


class UnsupportedOnCpu(NotImplementedError):
    """A feature that the CPU engine lacks was asked for. The message names the feature and the way out."""


def unsupported(feature: str, fix: str = "Serve this model on a GPU.") -> UnsupportedOnCpu:
    return UnsupportedOnCpu(f"The cpu-engine mod does not support {feature}. {fix}")
