"""Zarr arrays for what exists nowhere else, and is changed in place."""

import asyncio
from pathlib import Path

import zarr
from zarr.abc.buffer import Buffer

from affseg.store.atomic import remove, write_bytes
from affseg.store.formats.zarr_tree import FolderStore
from affseg.store.zarr_write import open_for_writing


class _DurableStore(FolderStore):
    """zarr's own writes wait neither for the disk nor, on Windows, for whoever is reading the chunk."""

    async def set(self, key: str, value: Buffer) -> None:
        await asyncio.to_thread(write_bytes, self.root / key, value.to_bytes())

    async def delete(self, key: str) -> None:
        await asyncio.to_thread(remove, self.root / key)


def open_durably(path: Path) -> zarr.Array:
    """The full-size level of an image that `create_image` made, for writing."""
    return open_for_writing(path, store=_DurableStore)
