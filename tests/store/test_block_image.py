import numpy as np
import pytest
import zarr
from skimage.transform import downscale_local_mean

from affseg.blockwise.plan import BlockPlan
from affseg.progress import NO_MONITOR
from affseg.store.block_image import block_image
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(("shape", "block"), [((70, 1100), (32, 64)), ((12, 24, 600), (4, 16, 128))])
def test_the_pyramid_of_blocks_is_that_of_the_whole(tmp_path, shape, block, dtype):
    data = np.random.default_rng(0).integers(0, 256, (2, 3, *shape)).astype(dtype)
    like = as_image(data, ImageSpec(axes="sc" + "zyx"[-len(shape) :]))
    image = block_image(tmp_path / "out.zarr", like, block, dtype, {}, channels=3, smallest_chunk=8)
    for part in reversed(list(BlockPlan(shape, 2, block))):
        image.write(part.sample, part.box, data[part.sample, :, *part.box.slices])
    image.finish(NO_MONITOR)
    assert len(image.factors) > 2
    for level, factors in enumerate(image.factors):
        whole = (..., *map(slice, np.floor_divide(shape, factors)))
        errors = (zarr.open_array(tmp_path / f"out.zarr/{level}")[:] - downscale_local_mean(data, (1, 1, *factors)))[
            whole
        ]
        assert np.abs(errors).max() <= (level if dtype == np.uint8 else 1e-3)
        assert abs(errors.mean()) < 0.3 * level + 1e-3
