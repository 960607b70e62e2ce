"""Embedded DuckDB, whose answer is the meaning of every SQL expression."""
