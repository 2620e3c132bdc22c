"""Containers of arrays in groups, whatever their format. Nothing is ever written to one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from affseg.geometry import Shape

#: The names that lead from the root of a container to something in it.
Key = tuple[str, ...]


@dataclass(frozen=True)
class Node:
    """A group, or an array if it has a `shape`."""

    attributes: Mapping[str, Any] = field(default_factory=dict)
    shape: Shape | None = None
    #: N5's attributes list x first, and we present its arrays with x last.
    is_reversed: bool = False


class Tree(ABC):
    def __init__(self) -> None:
        self._nodes: dict[Key, Node | None] = {}

    def node(self, key: Key) -> Node | None:
        if key not in self._nodes:
            self._nodes[key] = self._read_node(key)
        return self._nodes[key]

    def close(self) -> None:  # noqa: B027 - most trees hold nothing open.
        """Release any open file. The arrays that the tree has returned stay readable."""

    def document(self, key: Key) -> Any:
        """The content of a JSON file in the container; None if there is none."""
        return None

    @abstractmethod
    def path(self, key: Key) -> str:
        """What a user would type to open `key`."""

    @abstractmethod
    def children(self, key: Key) -> list[str]:
        """The names in a group, in any order. Some may turn out to be neither groups nor arrays."""

    @abstractmethod
    def array(self, key: Key) -> Any:
        """A lazy array-like."""

    @abstractmethod
    def _read_node(self, key: Key) -> Node | None: ...
