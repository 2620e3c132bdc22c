import numpy as np
import pytest

from affseg.errors import InputError
from affseg.ops.codes import BACKGROUND, HIDDEN, UNFINISHED, IdCoder


@pytest.mark.parametrize("dtype", ["bool", "u1", "i1", "u2", ">u4", "i8", "u8", "f2", "f4"])
def test_small_ids_are_their_own_codes(dtype):
    codes = IdCoder("labels").encode(np.array([0, 1, 1], dtype))
    assert (codes.tolist(), codes.dtype) == ([BACKGROUND, 1, 1], np.int32)


def test_ids_that_differ_only_in_their_high_or_low_bits_stay_apart_from_block_to_block():
    ids = np.array([5, 2**30, 2**31 - 1, 2**32, 2**32 + 5, 2**63, 2**63 + 1, 2**64 - 4], np.uint64)
    coder = IdCoder("labels")
    last_first = coder.encode(ids[:3:-1])
    codes = coder.encode(ids)
    assert len(set(codes)) == len(ids)
    assert ((codes > 0) & (codes != UNFINISHED)).all()
    assert codes[:3:-1].tolist() == last_first.tolist()


@pytest.mark.parametrize(
    "reserved",
    [
        np.array([2**64 - 3, 2**64 - 2, 2**64 - 1], np.uint64),
        np.array([-1, -128], np.int8),
        np.array([-1, -(2**32), -(2**63)], np.int64),
        np.array([np.nan, np.inf, -1, -1e30, 2.0**64]),
    ],
)
def test_reserved_ids_are_hidden(reserved):
    assert (IdCoder("labels").encode(reserved) == HIDDEN).all()


def test_large_ids_stored_as_floats_stay_apart():
    assert len(set(IdCoder("labels").encode(np.array([1, 2.0**40, 2.0**40 + 1, 2.0**63])))) == 4


def test_fractional_labels_are_refused_by_name_and_value():
    with pytest.raises(InputError, match=r"cells\.tif hold values such as 0\.5"):
        IdCoder("cells.tif").encode(np.array([1, 0.5]))
