"""Palettes, white as zero and transparency, against what Pillow shows."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from affseg import InputError, open_image, open_labels
from affseg.store.opening import as_labels

RNG = np.random.default_rng(0)
INDICES = RNG.integers(0, 16, (20, 24), np.uint8)
COLOURS = RNG.integers(0, 256, (20, 24, 3), np.uint8)
GREYS = RNG.permutation(256).astype(np.uint8)


def read(path, **options):
    return np.moveaxis(open_image(path, **options).read(), 0, -1).squeeze()


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(("palette", "mode"), [(COLOURS.ravel()[:48], "RGB"), (GREYS.repeat(3), "L")])
def test_a_palette_gives_an_image_its_colours_and_labels_their_indices(tmp_path, suffix, palette, mode):
    picture = Image.fromarray(INDICES)
    picture.putpalette(palette.tobytes())
    for name in ("z1", "z2"):
        picture.save(path := tmp_path / f"{name}.{suffix}")
    assert np.array_equal(read(path), picture.convert(mode))
    assert np.array_equal(read(tmp_path)[1], picture.convert(mode))
    assert "palette" in open_image(path).notes[0]
    assert np.array_equal(open_labels(path).read(), INDICES)
    assert np.array_equal(as_labels(open_image(tmp_path)).read()[1], INDICES)
    if mode == "RGB":
        assert np.array_equal(read(path, axes="yx"), INDICES), "A project has recorded these axes."


@pytest.mark.parametrize(
    ("imagej", "lut"), [(True, [GREYS, GREYS[::-1], GREYS]), (False, np.outer([0, 1, 0], range(256)))]
)
def test_the_lut_of_a_microscope_leaves_the_measured_values(tmp_path, imagej, lut):
    tifffile.imwrite(tmp_path / "a.tif", INDICES, imagej=imagej, colormap=np.uint16(lut) * 257)
    assert np.array_equal(read(tmp_path / "a.tif"), INDICES)


@pytest.mark.parametrize(("dtype", "white"), [(bool, 1), (np.uint8, 255), (np.uint16, 65535)])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_white_as_zero_inverts_an_image_and_not_labels(tmp_path, dtype, white, compression):
    stored = INDICES.astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite", compression=compression)
    assert np.array_equal(read(tmp_path / "a.tif"), white - stored.astype(int))
    assert np.array_equal(open_labels(tmp_path / "a.tif").read(), stored)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("colours", [COLOURS, COLOURS[..., :1]])
def test_alpha_is_no_channel_and_hides_what_is_fully_transparent(tmp_path, suffix, colours):
    Image.fromarray(np.dstack([colours, INDICES])).save(tmp_path / f"a.{suffix}")
    assert np.array_equal(read(tmp_path / f"a.{suffix}"), np.where(INDICES[..., None], colours, 0).squeeze())


def test_a_fourth_channel_that_tifffile_called_alpha_stays_unless_it_looks_like_it(tmp_path):
    for fourth, channels in ((INDICES, 4), (INDICES * 0, 4), (INDICES | 255, 3)):
        tifffile.imwrite(tmp_path / "a.tif", np.dstack([COLOURS, fourth]))
        assert np.array_equal(read(tmp_path / "a.tif"), np.dstack([COLOURS, fourth])[..., :channels])


def test_cmyk_is_read_as_rgb(tmp_path):
    picture = Image.fromarray(COLOURS).convert("CMYK")
    picture.save(tmp_path / "a.tif")
    assert np.array_equal(read(tmp_path / "a.tif"), picture.convert("RGB"))


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA"])
def test_grey_labels_may_be_saved_in_colour(tmp_path, suffix, mode):
    Image.fromarray(INDICES).convert(mode).save(tmp_path / f"a.{suffix}")
    assert np.array_equal(open_labels(tmp_path / f"a.{suffix}").read(), INDICES)


def test_a_mask_that_is_drawn_in_black_on_nothing_is_its_alpha(tmp_path):
    Image.fromarray(np.dstack([COLOURS * 0, INDICES])).save(tmp_path / "a.png")
    assert np.array_equal(open_labels(tmp_path / "a.png").read(), INDICES)


def test_a_colour_anywhere_in_labels_is_refused():
    pictures = np.zeros((2, 20, 24, 3), np.uint8)
    pictures[1, 3, 4, 2] = 9
    with pytest.raises(InputError, match="colour"):
        open_labels(pictures, axes="syxc").read(sample=1)
