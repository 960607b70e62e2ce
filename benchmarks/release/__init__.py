"""The release check: builds the package, and uses it from new environments."""
