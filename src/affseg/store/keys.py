"""The hashes by which stored jobs and checksums are found again. What goes into them must never change."""

import dataclasses
import hashlib
import json
from typing import Any


def key_of(*parts: Any) -> str:
    """The SHA-256 of JSON values, and of anything that `key_text` takes."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=key_text).encode()).hexdigest()


def key_text(value: Any) -> str:
    """Like `repr`, but a dataclass must have a `key_name`, which stays when the class is renamed."""
    if dataclasses.is_dataclass(type(value)):
        fields = (f"{field.name}={key_text(getattr(value, field.name))}" for field in dataclasses.fields(value))
        return f"{value.key_name}({', '.join(fields)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key_text(key)}: {key_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(key_text, value))}]"
    if isinstance(value, tuple):
        return f"({key_text(value[0])},)" if len(value) == 1 else f"({', '.join(map(key_text, value))})"
    return repr(value)
