import json

import numpy as np
import pytest
import zarr

from affseg import InputError, open_image
from affseg.store import limits
from affseg.store.browsing import list_images

from helpers import write_zarr


def test_a_terabyte_with_one_chunk_opens_and_gives_a_part(tmp_path):
    zarr.create_array(tmp_path, shape=(10_000,) * 3, chunks=(64,) * 3, dtype="u1")[5000, 7, 9] = 1
    assert np.argwhere(open_image(tmp_path).read(np.s_[5000:5001, :99, :99])).tolist() == [[0, 0, 7, 9]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": [10**30, 9, 9]}, "along one axis"),
        ({"shape": [2**30] * 3}, "voxels"),
        ({"shape": [-5, 9, 9]}, "metadata"),
        ({"shape": "large"}, "metadata"),
        ({"chunks": [2**20] * 3}, "bytes in one piece"),
        ({"chunks": [0, 1, 1]}, "damaged"),
        ({"shape": [2] * 40, "chunks": [1] * 40}, "40 axes"),
        ({"shape": [10**8, 9, 9, 9], "chunks": [1] * 4}, "separate pictures"),
    ],
)
def test_an_absurd_size_is_refused(tmp_path, volume, change, cause):
    metadata = write_zarr(tmp_path, volume) / ".zarray"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        open_image(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "[" * 100_000,
        "3",
        '{"resolution": [1, 0, 1]}',
        '{"resolution": [1, NaN, 1]}',
        '{"resolution": ["a", "b", "c"]}',
        '{"resolution": [1, 2, 3, 4, 5]}',
        '{"offset": [1e300, 0, 0]}',
        '{"axistags": "z y x"}',
    ],
    ids=lambda text: text[:30],
)
def test_absurd_attributes_are_refused(tmp_path, volume, text):
    (write_zarr(tmp_path, volume) / ".zattrs").write_text(text)
    with pytest.raises(InputError):
        open_image(tmp_path)


@pytest.mark.parametrize(
    "datasets", [[{"path": "."}], [{"path": "../other"}], [{"path": "0"}] * 99, [{"path": "1"}], 3]
)
def test_a_pyramid_whose_levels_make_no_sense_is_refused(tmp_path, volume, datasets):
    zarr.create_group(tmp_path, zarr_format=2, attributes={"multiscales": [{"datasets": datasets}]})
    write_zarr(tmp_path / "0", volume)
    with pytest.raises(InputError):
        open_image(tmp_path)


def test_too_deep_too_many_and_too_long_are_refused_but_a_named_array_still_opens(tmp_path, volume, monkeypatch):
    deep = write_zarr(tmp_path.joinpath("deep.zarr", *"g" * (limits.MAX_DEPTH + 1)), volume)
    with pytest.raises(InputError, match="groups within groups"):
        open_image(tmp_path / "deep.zarr")
    assert open_image(deep).shape == volume.shape
    monkeypatch.setattr(limits, "MAX_ENTRIES", 3)
    for name in "abcd":
        write_zarr(tmp_path / "many.zarr" / name, volume, note="x" * 2000)
    with pytest.raises(InputError, match="more than 3 groups and arrays"):
        list_images(tmp_path / "many.zarr")
    monkeypatch.setattr(limits, "MAX_METADATA_BYTES", 1000)
    with pytest.raises(InputError, match="bytes of metadata"):
        open_image(tmp_path / "many.zarr" / "a")


def test_a_coarser_level_that_is_larger_than_the_image_is_left_out(tmp_path, volume):
    zarr.create_group(tmp_path, zarr_format=2, attributes={"multiscales": [{"datasets": [{"path": n} for n in "01"]}]})
    write_zarr(tmp_path / "0", volume)
    zarr.create_array(tmp_path / "1", shape=(10**5,) * 3, chunks=(8,) * 3, dtype="u2", zarr_format=2)
    assert not open_image(tmp_path).stored.coarser_levels
