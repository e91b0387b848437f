"""Makes users' text safe to show in a terminal."""

REPEATED = "repeated captions"  # names a retrieval score that is there only if many are


def printable(text: str) -> str:
    """Escapes the characters that could break a row or send codes to the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
