"""The lock, the wheelhouse, and building and verifying the image."""
