"""Recipes: their format, the catalogue, mods, and other projects' formats."""
