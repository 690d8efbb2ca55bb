"""Other people's catalogues: git repositories of recipes and run.sh mods, each held at one commit."""
