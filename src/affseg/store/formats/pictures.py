"""PNG and JPEG."""

from pathlib import Path
from typing import Any

import numpy as np

from affseg.errors import InputError
from affseg.store.formats import colours
from affseg.store.formats.file_array import WholeFileArray
from affseg.store.formats.read_errors import require
from affseg.store.formats.scenes import Scene, SceneFile

PNG, JPEG = b"\x89PNG", b"\xff\xd8\xff"
_ORIENTATION = 0x0112
#: The samples of a pixel, by the colour type in a PNG's header.
_PNG_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}


class PictureFile(SceneFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with path.open("rb") as file:
            self._header = file.read(26)

    def scene(self, number: int) -> Scene:
        return self._png() if self._header.startswith(PNG) else self._jpeg()

    def _png(self) -> Scene:
        # `Image.open` refuses pictures as large as a section from an electron microscope.
        open_png = require("PIL.PngImagePlugin", "PNG", "pillow").PngImageFile
        with open_png(self.path) as picture:
            if picture.is_animated:
                raise InputError(f"{self.path} is an animation. Save its frames as a TIFF stack, or one to a file.")
        is_deep = self._header[24] == 16
        samples = _PNG_SAMPLES[self._header[25]]

        def decode() -> np.ndarray:
            # Pillow would cut 16 bits to 8 in anything but plain grey.
            if is_deep:
                pixels = require("imagecodecs", "16-bit PNG").png_decode(self.path.read_bytes())
            else:
                with open_png(self.path) as opened:
                    pixels = np.asarray(opened, np.uint8)
            pixels = np.atleast_3d(pixels)[..., :samples]
            return _with_usable_alpha(pixels) if samples in (2, 4) else pixels

        scene = self._scene(picture, samples, np.uint16 if is_deep else np.uint8, decode)
        if picture.mode == "P":
            return colours.through_palette(scene, self.path.name, _palette(picture))
        return colours.without_alpha(scene, 2, samples - 1) if samples in (2, 4) else scene

    def _jpeg(self) -> Scene:
        open_jpeg = require("PIL.JpegImagePlugin", "JPEG", "pillow").JpegImageFile
        with open_jpeg(self.path) as picture:
            is_turned = picture.getexif().get(_ORIENTATION, 1) > 1

        def decode() -> np.ndarray:
            with open_jpeg(self.path) as opened:
                return np.asarray(opened.convert("RGB") if opened.mode == "CMYK" else opened)

        notes = [f"{self.path} is read as it is stored, though it asks viewers to turn it."] if is_turned else []
        return self._scene(picture, min(len(picture.getbands()), 3), np.uint8, decode, notes=notes, is_lossy=True)

    def _scene(self, picture: Any, samples: int, dtype: Any, decode: Any, **others: Any) -> Scene:
        shape = (picture.height, picture.width, samples) if samples > 1 else (picture.height, picture.width)
        return Scene([WholeFileArray(self.path, shape, dtype, decode)], "yxc"[: len(shape)], **others)


def _with_usable_alpha(pixels: np.ndarray) -> np.ndarray:
    """`pixels`, (y, x, colours and alpha), changed if showing them on black would leave nothing to see."""
    colours, alpha = pixels[..., :-1], pixels[..., -1:]
    if not alpha.any():
        return np.dstack([colours, alpha + 1])
    is_black_on_nothing = not colours.any() and not alpha.all()
    return alpha.repeat(pixels.shape[-1], -1) if is_black_on_nothing else pixels


def _palette(picture: Any) -> np.ndarray:
    """(entries, RGB), with black for those that are fully transparent. No pixel is decoded."""
    palette = np.frombuffer(picture.palette.palette, np.uint8).reshape(-1, 3).copy()
    # Pillow gives the one transparent index, or else the alpha of each entry.
    transparency = picture.info.get("transparency", b"")
    if isinstance(transparency, int):
        palette[transparency] = 0
    else:
        palette[np.flatnonzero(np.frombuffer(transparency[: len(palette)], np.uint8) == 0)] = 0
    return palette
