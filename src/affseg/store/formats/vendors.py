"""The formats of Zeiss, Nikon and Leica, through the libraries of the extra `formats`."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.store.cache import Decoder
from affseg.store.formats.file_array import CompressedArray, FileArray, mapped_array
from affseg.store.formats.read_errors import FORMATS_EXTRA, require
from affseg.store.formats.scenes import Calibration, Scene, SceneFile, calibration
from affseg.store.lazy import Cropped, Regrouped

CZI, ND2 = b"ZISRAWFILE", b"\xda\xce\xbe\x0a"
#: The codes of CZI's compressions that czifile does not know: Zstandard, without and with a header.
_ZSTD, _ZSTD_WITH_HEADER = 5, 6
#: The tag of a LIF's channel that is the blue of a colour camera.
_BLUE = "3"


def _letters(dimensions: Iterable[str], *, positions: str = "", channels: str = "") -> str:
    """Our letters for a vendor's dimensions. Any other, such as time, view or angle, counts separate pictures."""
    letters = {"X": "x", "Y": "y", "Z": "z", "C": "c"} | dict.fromkeys(positions, "p") | dict.fromkeys(channels, "c")
    return "".join(letters.get(dimension[0], "s") for dimension in dimensions)


class CziFile(SceneFile):
    """Zeiss CZI. The tiles of a scene are put together, the later ones on top."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        czifile = require("czifile", "CZI", FORMATS_EXTRA)
        if not czifile.__version__.startswith("2019."):
            raise InputError(f"Reading CZI needs czifile 2019. Install it with: pip install {FORMATS_EXTRA}")
        with czifile.CziFile(path) as file:
            self._metadata = ElementTree.fromstring(file.metadata() or "<none/>")
            entries = file.subblock_directory
        if any(entry.file_part for entry in entries):
            raise InputError(f"{path} is one part of a CZI in several files. Save it as a single file in ZEN.")
        self._scenes: dict[int, list[Any]] = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: entry.mosaic_index or 0):
            # The tiles of a slide's pyramid are stored smaller than the area that they cover.
            is_pyramid = entry.pyramid_type or entry.stored_shape < entry.shape
            if not is_pyramid:
                self._scenes[dict(zip(entry.axes, entry.start, strict=True)).get("S", 0)].append(entry)

    def titles(self) -> dict[int, str]:
        scenes = self._metadata.iterfind(".//Dimensions/S/Scenes/Scene")
        names = {scene.get("Index"): scene.get("Name", "") for scene in scenes}
        return {number: names.get(str(number), "") for number in sorted(self._scenes)}

    def scene(self, number: int) -> Scene:
        entries = self._scenes[number]
        subblocks = _Subblocks(self.path, entries)
        # The fourth sample of a colour camera's pixel is padding.
        array = Cropped(subblocks, Box.of_shape((*subblocks.shape[:-1], min(subblocks.shape[-1], 3))))
        dimensions = entries[0].axes
        needed = [axis for axis, name in enumerate(dimensions) if array.shape[axis] > 1 or name in "YX"]
        distances = self._metadata.iterfind(".//Scaling/Items/Distance")
        meters = {distance.get("Id"): float(distance.findtext("Value") or 0) for distance in distances}
        return Scene(
            [Regrouped(array, [[axis] for axis in needed])],
            _letters((dimensions[axis] for axis in needed), channels="0"),
            calibration("µm", **{axis: 1e6 * meters.get(axis.upper(), 0) for axis in "zyx"}),
            [channel.get("Name", "") for channel in self._metadata.iterfind(".//Image/Dimensions/Channels/Channel")],
            is_lossy=any(entry.compression == 1 for entry in entries),
        )


class _Subblocks(CompressedArray):
    """The box around the subblocks of a CZI's scene, with 0 where there is none."""

    def __init__(self, path: Path, entries: list[Any]) -> None:
        self._entries = entries
        starts = np.array([entry.start for entry in entries])
        self._starts = starts - starts.min(0)
        self._stops = self._starts + [entry.shape for entry in entries]
        dtype = np.result_type(*{np.dtype(entry.dtype).base for entry in entries})
        super().__init__(path, self._stops.max(0).tolist(), dtype, (self._stops - self._starts).max(0).tolist())

    def pieces(self, box: Box) -> Iterable[tuple[Hashable, Box]]:
        overlaps = ((self._starts < box.stop) & (self._stops > box.start)).all(1)
        return [(n, Box.at(self._starts[n], self._entries[n].shape)) for n in np.flatnonzero(overlaps).tolist()]

    @contextlib.contextmanager
    def decoder(self) -> Iterator[Decoder]:
        segment_at = require("czifile", "CZI", FORMATS_EXTRA).Segment
        with tifffile.FileHandle(self._file.path) as file:
            yield lambda number: _subblock_pixels(segment_at(file, self._entries[number].file_position).data())


def _subblock_pixels(subblock: Any) -> np.ndarray:
    if subblock.compression not in (_ZSTD, _ZSTD_WITH_HEADER):
        return subblock.data()
    content = subblock.data(raw=True)
    # The header starts with its own length. One of three bytes may say that low and high bytes are stored apart.
    header = content[: content[0]] if subblock.compression == _ZSTD_WITH_HEADER else b""
    data = np.frombuffer(require("imagecodecs", "CZI").zstd_decode(content[len(header) :]), np.uint8)
    if len(header) == 3 and header[2] & 1:
        data = data.reshape(2, -1).T.ravel()
    pixels = data.view(np.dtype(subblock.dtype).base).reshape(subblock.stored_shape)
    blue_first = [2, 1, 0, 3][: pixels.shape[-1]] if pixels.shape[-1] > 1 else [0]
    return pixels[..., blue_first]


class Nd2File(SceneFile):
    """Nikon ND2, whose stage positions all have one shape, and so are one scene."""

    def scene(self, number: int) -> Scene:
        with require("nd2", "ND2", FORMATS_EXTRA).ND2File(self.path) as file:
            array = _Frames(self.path, file)
            notes = []
            if file.attributes.sequenceCount < array.frames:
                count = file.attributes.sequenceCount
                notes.append(f"{self.path.name} ends after {count} of its {array.frames} frames. The rest read as 0.")
            # Files from before 2008 have only the sizes.
            channels = [] if file.is_legacy else file.metadata.channels
            is_calibrated = channels[0].volume.axesCalibrated if channels else (True, True, True)
            sizes = {
                axis: size for axis, size, known in zip("xyz", file.voxel_size(), is_calibrated, strict=True) if known
            }
            return Scene(
                [array],
                _letters(file.sizes, positions="P", channels="S"),
                calibration("µm", **sizes) if "x" in sizes else {},
                [channel.channel.name for channel in channels],
                notes,
            )


class _Frames(CompressedArray):
    """The frames of an ND2, each with all its channels."""

    def __init__(self, path: Path, file: Any) -> None:
        self._nd2 = file
        self._loops = [n for name, n in file.sizes.items() if name not in "CYXS"]
        self.frames = int(np.prod(self._loops))
        super().__init__(path, file.shape, file.dtype, [n if name in "CYXS" else 1 for name, n in file.sizes.items()])

    @contextlib.contextmanager
    def decoder(self) -> Iterator[Decoder]:
        def decode(frame: Box) -> np.ndarray:
            number = np.ravel_multi_index((0, *frame.start[: len(self._loops)]), (1, *self._loops))
            # The frame is a view of a memory map, which closes with the file.
            return self._nd2.read_frame(number).copy()

        with self._nd2:
            yield decode


class LifFile(SceneFile):
    """Leica LIF. The tiles of a tile scan are separate pictures."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with require("liffile", "LIF", FORMATS_EXTRA).LifFile(path) as file:
            self._images = list(file.images)

    def titles(self) -> dict[int, str]:
        return {n: image.name for n, image in enumerate(self._images) if not image.is_flim and "X" in image.sizes}

    def scene(self, number: int) -> Scene:
        image = self._images[number]
        channels = image.xml_element.findall("./Data/Image/ImageDescription/Channels/ChannelDescription")
        channels.sort(key=lambda channel: int(channel.get("BytesInc")))
        names = [c.findtext("ChannelProperty[Key='DyeName']/Value") or c.get("LUTName") for c in channels]
        is_bgr = image.sizes.get("S") == 3 and channels[0].get("ChannelTag") == _BLUE
        axes = _letters(image.sizes, positions="M", channels="SλΛ")
        return Scene([self._array(image, is_bgr)], axes, _lif_calibration(image), names[::-1] if is_bgr else names)

    def _array(self, image: Any, is_bgr: bool) -> FileArray:
        """LIF is never compressed. liffile maps it only while the file is open, so it is mapped here."""
        shape, block = list(image.shape), image.memory_block
        if block.size < image.nbytes:
            raise ValueError("it is shorter than its planes")
        if "S" not in image.sizes:
            return mapped_array(self.path, block.offset, shape, image.dtype)
        # The rows of colour pictures are padded to a multiple of four bytes.
        rows = (*shape[:-2], block.size // image.itemsize // int(np.prod(shape[:-2])))

        def load() -> np.ndarray:
            padded = np.memmap(self.path, image.dtype, "r", block.offset, rows)
            pixels = padded[..., : shape[-2] * shape[-1]].reshape(shape)
            return pixels[..., ::-1] if is_bgr else pixels

        return FileArray(self.path, shape, image.dtype, load)


def _lif_calibration(image: Any) -> Calibration:
    """liffile gives the position of each pixel's centre, in metres."""
    positions = {axis: image.coords.get(axis.upper(), ()) for axis in "zyx"}
    return calibration("µm", **{axis: 1e6 * (at[1] - at[0]) for axis, at in positions.items() if len(at) > 1})
