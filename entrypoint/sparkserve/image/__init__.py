"""Builds, verifies and carries the image, and native mode's venv."""
