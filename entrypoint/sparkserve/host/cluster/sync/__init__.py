"""Copies the image and the weights to the other nodes."""
