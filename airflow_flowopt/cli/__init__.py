"""The `flowopt` command."""
