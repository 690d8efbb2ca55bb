"""The wheel lock, and the wheelhouse that it fills."""
