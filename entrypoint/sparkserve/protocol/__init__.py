"""What the host and the container exchange: the launch, its state and its results."""
