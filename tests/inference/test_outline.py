from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import ndimage
from tiny_sam import save_tiny_sam

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.outline import NoRoomError, Outliner, Prompt
from affseg.inference.precomputed import PrecomputedLabels
from affseg.network.sam import SIDE, Sam
from affseg.ops.labels import box_around
from affseg.progress import Cancelled, CancelToken, Monitor, Notice
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels

from helpers import cells, photo

OUTLINER = Outliner(device="cpu")


def ellipse(shape, centre, radii):
    return sum(((axis - c) / r) ** 2 for axis, c, r in zip(np.indices(shape), centre, radii, strict=True)) <= 1


def picture(*masks, **spec):
    labels = sum(number * mask for number, mask in enumerate(masks, 1))
    return as_image(photo(labels), ImageSpec(axes="zyx"[-labels.ndim :], **spec))


def outlined(image, prompt, outliner=OUTLINER, **options):
    """The outline as a mask of the whole image, after a check of what every outline promises."""
    found = outliner.outline(image, 0, prompt, **options)
    assert ndimage.label(found.mask)[1] == 1
    assert box_around(found.mask, found.box) == found.box
    mask = np.zeros(image.shape, bool)
    mask[found.box.slices] = found.mask
    return mask


def box_of(mask):
    return box_around(mask, Box.of_shape(mask.shape))


def iou(one, other):
    return (one & other).sum() / (one | other).sum()


@pytest.mark.parametrize(("centre", "radii"), [((90, 150), (5, 7)), ((100, 120), (50, 70)), ((3, 250), (14, 20))])
def test_a_click_or_a_box_finds_an_object_of_any_size_and_at_the_edge(centre, radii):
    truth = ellipse((200, 256), centre, radii)
    assert iou(outlined(picture(truth), Prompt((centre,))), truth) > 0.8
    assert iou(outlined(picture(truth), Prompt(box=box_of(truth).grow(1))), truth) > 0.75


@pytest.mark.parametrize("channels", [2, 3, 5])
def test_dark_objects_in_any_number_of_channels(channels):
    truth = ellipse((80, 90), (40, 50), (12, 17))
    raw = np.array([1000 - photo(truth * 1, seed) for seed in range(channels)], np.float32)
    raw[:, :5] = np.nan
    assert iou(outlined(as_image(raw, ImageSpec(axes="cyx")), Prompt(((42, 45),))), truth) > 0.85


def test_cells_of_a_tissue():
    tissue = cells()
    image, scores = as_image(tissue.raw), []
    for voxel in [(50, 50), (60, 130), (100, 96), (140, 60)]:
        truth = tissue.labels == tissue.labels[voxel]
        click = tuple(np.round(ndimage.center_of_mass(truth)).astype(int).tolist())
        scores.append(iou(outlined(image, Prompt((click,)), diameter=22), truth))
    assert np.mean(scores) > 0.7


def test_further_clicks_and_labelled_neighbours_are_obeyed():
    left, right = (ellipse((70, 110), (35, x), (14, 15)) for x in (42, 66))
    image = picture(left | right)
    assert iou(outlined(image, Prompt(((35, 42), (35, 66)))), left | right) > 0.85
    assert iou(outlined(image, Prompt(((35, 42),), ((35, 66),))), left) > 0.75
    beside = outlined(image, Prompt(box=box_of(left | right)), labelled=lambda box: 7 * right[box.slices])
    assert not beside[right].any()
    assert iou(beside, left & ~right) > 0.8
    for prompt in (Prompt(((35, 66),)), Prompt(box=Box((32, 63), (38, 69)))):
        with pytest.raises(NoRoomError, match="belongs to an object"):
            outlined(image, prompt, labelled=lambda box: 7 * right[box.slices])


@pytest.mark.parametrize("shape", [(60, 60), (2, 3), (5, 40, 40)])
def test_a_blank_image_still_gives_an_object(shape):
    image = as_image(np.zeros(shape, np.uint8), ImageSpec(axes="zyx"[-len(shape) :]))
    assert outlined(image, Prompt((image.box.centre,)))[image.box.centre]
    box = Box.around(image.box.centre, (1, 20, 30)[-len(shape) :]) & image.box
    assert outlined(image, Prompt(box=box))[box.slices].mean() > 0.5


@pytest.mark.parametrize("prompt", [Prompt(), Prompt(((9, 99),)), Prompt(box=Box((50, 50), (60, 60)))])
def test_a_prompt_that_means_nothing_is_refused(prompt):
    with pytest.raises(InputError, match="Click inside an object"):
        outlined(as_image(np.zeros((40, 40))), prompt)


@pytest.mark.parametrize(
    "prompt",
    [Prompt(((12, 30, 36),)), Prompt(box=Box((10, 18, 21), (11, 43, 52))), Prompt(box=Box((5, 30, 21), (18, 31, 52)))],
    ids=["click", "box", "box from the side"],
)
def test_one_prompt_follows_an_object_through_the_planes_and_not_into_the_next(prompt):
    truth, above = (ellipse((34, 64, 72), (z, 30, 36), (6, 12, 15)) for z in (11, 25))
    mask = outlined(picture(truth, above, voxel_size=(2, 1, 1)), prompt)
    assert iou(mask, truth) > 0.75
    assert not mask[above].any()


def test_a_thick_box_limits_the_planes_and_a_click_in_another_plane_extends_them():
    column = np.broadcast_to(ellipse((48, 48), (24, 24), (9, 9)), (14, 48, 48)).copy()
    assert box_of(outlined(picture(column), Prompt(box=Box((3, 14, 14), (9, 35, 35))))).slices[0] == slice(3, 9)
    column[5:9] = False
    assert iou(outlined(picture(column), Prompt(((2, 24, 24), (11, 22, 25)))), column) > 0.6


def test_the_model_decides_what_the_picture_leaves_open():
    image, box = as_image(np.random.default_rng(0).random((80, 80))), Box((25, 25), (55, 55))
    square = np.zeros(image.shape, np.uint8)
    square[box.slices] = 1
    alone = outlined(image, Prompt(box=box))
    assert outlined(image, Prompt(box=box), model=PrecomputedLabels(as_labels(square))).sum() > 1.05 * alone.sum()


@pytest.fixture(scope="module")
def sam_folder(tmp_path_factory):
    return save_tiny_sam(tmp_path_factory.mktemp("sam"))


@pytest.fixture
def embedded(monkeypatch):
    """The pictures that SAM has embedded."""
    pictures, embed = [], Sam.embed
    monkeypatch.setattr(Sam, "embed", lambda sam, picture: pictures.append(picture) or embed(sam, picture))
    return pictures


def test_a_view_is_embedded_once_but_never_for_a_prompt_and_can_be_cancelled(sam_folder, embedded):
    truth = ellipse((200, 600), (100, 500), (10, 10))
    image, outliner, token = picture(truth), Outliner(sam_folder, "cpu"), CancelToken()
    outlined(image, Prompt(((100, 500),)), outliner, diameter=20)
    assert not embedded
    with pytest.raises(Cancelled):
        outliner.prepare(image, 0, image.box, 20, Monitor(lambda event: token.cancel(), token))
    assert len(embedded) == 1
    with ThreadPoolExecutor() as pool:
        preparing = pool.submit(outliner.prepare, image, 0, image.box, 20)
        # Masks of random weights agree with nothing, and so do no harm.
        assert iou(outlined(image, Prompt(((100, 500),)), outliner, diameter=20), truth) > 0.8
        preparing.result()
    outliner.prepare(image, 0, image.box, 21)
    outlined(image, Prompt(((100, 500),), ((100, 520),), box_of(truth)), outliner, diameter=21)
    assert len(embedded) == 3


def test_the_masks_of_sam_count_and_land_where_they_belong(sam_folder, monkeypatch):
    def whole_box(sam, embedding, prompt):
        logits = np.full((3, SIDE // 4, SIDE // 4), -9, np.float32)
        logits[:, *map(slice, *np.round(prompt.box / 4).astype(int))] = 9
        return logits, np.ones(3)

    monkeypatch.setattr(Sam, "masks", whole_box)
    monkeypatch.setattr("affseg.inference.outline_plane._SAM_WEIGHT", 1)
    image, box = as_image(np.random.default_rng(0).random((300, 700))), Box((200, 520), (230, 560))
    outliner = Outliner(sam_folder, "cpu")
    outliner.prepare(image, 0, Box((0, 0), (50, 50)), 20)
    assert outlined(image, Prompt(box=box), outliner)[box.slices].mean() < 0.85
    outliner.prepare(image, 0, image.box, 20)
    assert outlined(image, Prompt(box=box), outliner)[box.slices].mean() > 0.93


def test_weights_that_cannot_be_loaded_leave_a_working_tool(sam_folder, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "sam2"}')
    (tmp_path / "model.safetensors").write_bytes((sam_folder / "model.safetensors").read_bytes())
    events, truth = [], ellipse((60, 60), (30, 30), (9, 12))
    image, outliner = picture(truth), Outliner(tmp_path, "cpu")
    for _ in range(2):
        outliner.prepare(image, 0, image.box, 20, Monitor(events.append))
    assert iou(outlined(image, Prompt(((30, 30),)), outliner), truth) > 0.8
    assert [type(event) for event in events] == [Notice]
    assert "SAM cannot be loaded" in events[0].text
