"""Counts, durations and sizes as they are written in messages."""

_BYTE_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


def counted(number: int, singular: str, plural: str = "") -> str:
    """Such as "1 object" and "1,200 objects". Pass `plural` where an s does not make it: "patches", "objects were"."""
    if number == 1:
        return f"1 {singular}"
    return f"{number:,} {plural or singular + 's'}"


def format_duration(seconds: float) -> str:
    """Such as "12 min": as roughly as an estimate deserves."""
    for unit, length, limit, decimals in (("s", 1, 90, 0), ("min", 60, 90, 0), ("h", 3600, 48, 1)):
        if seconds < limit * length:
            return f"{max(seconds / length, 1):.{decimals}f} {unit}"
    return f"{seconds / 86400:.1f} days"


def format_bytes(count: float) -> str:
    unit, size = next((step for step in _BYTE_UNITS if count >= step[1]), _BYTE_UNITS[-1])
    decimals = 1 if count < 10 * size else 0
    return f"{count / size:.{decimals}f} {unit}"
