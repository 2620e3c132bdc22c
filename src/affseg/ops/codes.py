"""Codes: one int32 for each voxel, which says whether it is an object (above 0), background or unknown."""

import threading

import numpy as np

from affseg.errors import InputError

BACKGROUND = 0
#: Nobody has labelled it, but it is not part of any finished object on its plane.
UNPAINTED = -1
#: Nothing may be learned or scored here: padding, NaN, masked out or held back.
HIDDEN = -2
#: The object that is being painted right now, whose outline cannot be trusted yet.
UNFINISHED = 2**31 - 1

_FIRST_LARGE_ID = 2**30
_FIRST_RESERVED = 2**64 - 3


class IdCoder:
    """Turns the ids of one label image, up to 2^64, into codes. An id keeps its code from block to block."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._large_ids: dict[int, int] = {}
        self._lock = threading.Lock()

    def encode(self, labels: np.ndarray) -> np.ndarray:
        """The codes of `labels`. NaN, negative ids and the three largest uint64 values become `HIDDEN`."""
        if labels.dtype.kind == "f":
            labels = self._whole_numbers(labels)
            codes = labels.clip(-1, _FIRST_LARGE_ID).astype(np.int32)
        else:
            codes = labels.astype(np.int32)
        if labels.dtype.kind in "if":
            codes[labels < 0] = HIDDEN
        if labels.dtype.itemsize >= 4 and (large := labels >= _FIRST_LARGE_ID).any():
            ids, inverse = np.unique(labels[large], return_inverse=True)
            codes[large] = np.array([self.code_of(int(i)) for i in ids])[inverse]
        return codes

    def code_of(self, label: int) -> int:
        if label < _FIRST_LARGE_ID:
            return label
        if label >= _FIRST_RESERVED:
            return HIDDEN
        with self._lock:
            return self._large_ids.setdefault(label, _FIRST_LARGE_ID + len(self._large_ids))

    def _whole_numbers(self, labels: np.ndarray) -> np.ndarray:
        labels = np.where(np.isfinite(labels), labels, -1).astype(np.float64)
        if (fractional := labels != np.floor(labels)).any():
            raise InputError(
                f"The labels {self._name} hold values such as {labels[fractional][0]:g}, but object ids are whole "
                "numbers. This may be a probability map, or labels that were resized with interpolation. "
                "Choose an image with one integer for each object."
            )
        return labels
