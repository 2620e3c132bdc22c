"""The panel's keys."""

from collections.abc import Callable
from typing import Any

from affseg.gui.context import Context


def bind_until_closed(context: Context, owner: Any, key: str, action: Callable[[], object]) -> None:
    """`owner` is the viewer, or a layer, whose keys come first while it is selected."""
    owner.bind_key(key, lambda _: action(), overwrite=True)
    context.on_close(lambda: owner.bind_key(key, None, overwrite=True))
