"""Formats that hold one array behind a header: MRC, NIfTI and numpy's own."""

import warnings

import numpy as np

from affseg.errors import InputError
from affseg.store.formats.file_array import FileArray, WholeFileArray, mapped_array
from affseg.store.formats.read_errors import FORMATS_EXTRA, require
from affseg.store.formats.scenes import Scene, SceneFile, calibration

NPY = b"\x93NUMPY"

#: The suffixes of tilt series and of stacks of particles.
_MRC_STACKS = (".mrcs", ".st", ".ali")


class MrcFile(SceneFile):
    def scene(self, number: int) -> Scene:
        mrcfile = require("mrcfile", "MRC", FORMATS_EXTRA)
        # Microscopes, and older programs, write headers that break the standard in harmless ways.
        with (
            warnings.catch_warnings(action="ignore"),
            mrcfile.open(self.path, permissive=True, header_only=True) as file,
        ):
            header = file.header
        shape, dtype = mrcfile.utils.data_shape_from_header(header), mrcfile.utils.data_dtype_from_header(header)
        if dtype == np.int8 and header.dmax > 127:
            # IMOD wrote bytes without a sign, before the standard gave them one.
            dtype = np.dtype(np.uint8)
        order = [int(header.maps), int(header.mapr), int(header.mapc)]
        space = "".join("xyz"[axis - 1] for axis in order) if sorted(order) == [1, 2, 3] else "zyx"
        # The space group of a stack of pictures is 0, but so is that of many tomograms.
        is_stack = header.ispg == 0 and (header.mz == 1 or self.path.suffix.lower() in _MRC_STACKS)
        axes = "syx" if is_stack or len(shape) == 2 else f"s{space}"
        counts = {axis: int(header[f"m{axis}"]) for axis in "zyx"}
        sizes = {axis: float(header.cella[axis]) / count for axis, count in counts.items() if count}
        array = mapped_array(self.path, header.nbytes + int(header.nsymbt), shape, dtype)
        return Scene([array], axes[-len(shape) :], calibration("angstrom", **sizes))


class NiftiFile(SceneFile):
    """NIfTI lists x first. Its voxels are read as they are stored, and are not turned by its affine."""

    def scene(self, number: int) -> Scene:
        image = require("nibabel", "NIfTI", FORMATS_EXTRA).load(self.path)
        data = image.dataobj
        # The header's slope and intercept, if it has any, make the values floats.
        dtype = data[(slice(1),) * data.ndim].dtype
        array: FileArray | WholeFileArray = FileArray(self.path, data.shape, dtype, lambda: data)
        if self.path.suffix.lower() == ".gz":
            array = WholeFileArray(self.path, data.shape, dtype, lambda: np.asarray(data, dtype))
        elif data.offset + array.size * data.dtype.itemsize > self.path.stat().st_size:
            raise ValueError("it is shorter than its planes")
        unit = image.header.get_xyzt_units()[0]
        sizes = dict(zip("xyz", image.header.get_zooms(), strict=False))
        is_calibrated = unit != "unknown" or set(sizes.values()) != {1}
        spacings = calibration(None if unit == "unknown" else unit, **sizes) if is_calibrated else {}
        return Scene([array], "xyzsccc"[: data.ndim], spacings)


class NpyFile(SceneFile):
    def scene(self, number: int) -> Scene:
        with self.path.open("rb") as file:
            is_pickle = b"|O" in file.read(128)
        if is_pickle:
            raise InputError(
                f"{self.path} holds Python objects, as Cellpose's _seg.npy does, and opening those can run code. "
                "Save the masks as PNG or TIFF, or the array alone with numpy.save."
            )
        mapped = np.load(self.path, mmap_mode="r")
        array = FileArray(self.path, mapped.shape, mapped.dtype, lambda: np.load(self.path, mmap_mode="r"))
        return Scene([array], "?" * mapped.ndim)
