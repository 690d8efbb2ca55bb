"""One address for several models: it starts the one that a request names, and stops others to make room."""
