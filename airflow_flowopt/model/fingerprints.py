"""Identity by content."""

from hashlib import sha256


def digest(*parts: object) -> str:
    """A short hash of values whose `repr` is the same in every process."""
    return sha256(repr(parts).encode()).hexdigest()[:20]
