"""PNG and JPEG."""

from pathlib import Path
from typing import Any

import numpy as np

from affseg.errors import InputError
from affseg.store import limits
from affseg.store.formats.file_array import FileArray, cached
from affseg.store.formats.read_errors import reading, require
from affseg.store.image import StoredArray

PNG, JPEG = b"\x89PNG", b"\xff\xd8\xff"
_ORIENTATION = 0x0112


def open_picture(path: Path) -> StoredArray:
    """A palette picture gives its indices, which is how it stores labels. Transparency is not a channel."""
    with reading(f"The picture {path}"), path.open("rb") as file:
        header = file.read(26)
        is_png = header.startswith(PNG)
        with _open(path, is_png) as picture:
            if is_png and picture.is_animated:
                raise InputError(f"{path} is an animation. Save its frames as a TIFF stack, or one to a file.")
            is_turned = not is_png and picture.getexif().get(_ORIENTATION, 1) > 1
            rows, columns, colours = picture.height, picture.width, len(set(picture.getbands()) - {"A"})
    # The header's bit depth and colour type; Pillow would cut 16 bits to 8 in anything but plain grey.
    is_deep = is_png and header[24] == 16
    colours = 1 if is_png and header[25] == 4 else min(colours, 3)
    shape = (rows, columns, colours) if colours > 1 else (rows, columns)
    dtype = np.dtype(np.uint16 if is_deep else np.uint8)
    limits.check_chunks(str(path), shape, dtype.itemsize)

    def decode() -> np.ndarray:
        if is_deep:
            pixels = require("imagecodecs", "16-bit PNG").png_decode(path.read_bytes())
        else:
            with _open(path, is_png) as picture:
                pixels = np.asarray(picture.convert("RGB") if picture.mode == "CMYK" else picture, dtype)
        return pixels.reshape(rows, columns, -1)[..., :colours].reshape(shape)

    notes = [f"{path} is read as it is stored, though it asks viewers to turn it."] if is_turned else []
    array = FileArray(path, shape, dtype, cached(decode))
    return StoredArray(array, str(path), "yxc"[: len(shape)], notes=notes, is_lossy=not is_png)


def _open(path: Path, is_png: bool) -> Any:
    # `Image.open` refuses pictures as large as a section from an electron microscope.
    if is_png:
        return require("PIL.PngImagePlugin", "PNG", "pillow").PngImageFile(path)
    return require("PIL.JpegImagePlugin", "JPEG", "pillow").JpegImageFile(path)
