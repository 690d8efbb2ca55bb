"""`sparkserve selftest`, inside the image: serves a few random layers and compares them with an oracle."""
