"""Reads a function's source for what its author could declare. It knows only a few safe idioms."""
