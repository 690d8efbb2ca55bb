"""What the Dockerfile runs before the project is in the image. An edit here reinstalls the wheels."""
