import pickle

import numpy as np
import pytest
import tifffile
from fake_results import ball, same_objects
from scipy import ndimage
from skimage import feature, filters, segmentation

import affseg
from affseg.analysis.correcting import seeded
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.reviewing.proposals import Fix
from affseg.analysis.reviewing.queue import ReviewQueue
from affseg.blockwise import plan
from affseg.blockwise.runner import SerialRunner
from affseg.cli.main import main
from affseg.errors import InputError
from affseg.inference.region import Region
from affseg.inference.threshold import ThresholdModel
from affseg.inference.whole_image import segment_image
from affseg.ops.thresholding import otsu_threshold
from affseg.progress import NO_MONITOR

SHAPE = (130, 150)
#: Of discs with a radius of 10: two pairs that touch, and three that stand alone.
CENTRES = [(25, 25), (25, 43), (64, 70), (77, 83), (30, 110), (105, 30), (100, 125)]


def discs(scale=1):
    shape = np.multiply(SHAPE, scale).astype(int)
    return np.any([ball(shape, np.multiply(centre, scale), 10 * scale) for centre in CENTRES], axis=0)


def imaged(mask, noise=0.03):
    rng = np.random.default_rng(0)
    signal = ndimage.gaussian_filter(mask.astype(float), 0.7) + rng.normal(0, noise, mask.shape)
    return (2000 + 1000 * signal).astype(np.uint16)


def by_scikit_image(raw, radius=10, spacing=None):
    mask = raw > filters.threshold_otsu(raw)
    depth = ndimage.distance_transform_edt(mask, spacing)
    seeds = np.zeros(raw.shape, int)
    for label, peak in enumerate(feature.peak_local_max(depth, radius // 2, exclude_border=False), 1):
        seeds[tuple(peak)] = label
    return segmentation.watershed(-depth, seeds, mask=mask)


def check_matches(found, expected, iou=0.85):
    assert found.max() == expected.max()
    for label in range(1, expected.max() + 1):
        ours = found == np.bincount(found[expected == label]).argmax()
        assert (ours & (expected == label)).sum() > iou * (ours | (expected == label)).sum()


def segmented(raw, **options):
    return affseg.segment("threshold", raw, **options).read()


def test_otsus_threshold_is_that_of_scikit_image():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.normal(0.1, 0.08, 8000), rng.normal(0.6, 0.15, 2000)])
    assert otsu_threshold(values) == pytest.approx(filters.threshold_otsu(values), abs=np.ptp(values) / 256)


@pytest.mark.parametrize("scale", [0.6, 1, 3])
def test_touching_discs_of_any_size_are_split_as_scikit_image_splits_them(scale):
    raw = imaged(discs(scale))
    expected = by_scikit_image(raw, round(10 * scale))
    assert expected.max() == len(CENTRES)
    check_matches(segmented(raw), expected, iou=0.8)


def with_holes(raw):
    holes = np.any([ball(SHAPE, np.add(centre, (2, 1)), 3.5) for centre in CENTRES], axis=0)
    return imaged(discs() & ~holes)


def with_gaps(raw):
    raw = raw.astype(np.float32)
    raw[:10] = np.nan
    return raw


@pytest.mark.parametrize(
    "spoil",
    [
        with_holes,
        with_gaps,
        lambda raw: imaged(discs(), noise=0.35),
        lambda raw: imaged(discs(), noise=0),
        lambda raw: raw + np.linspace(0, 250, SHAPE[1]),
        lambda raw: raw + np.linspace(0, 1200, SHAPE[1]),
        lambda raw: raw - 0.12 * np.square(np.indices(SHAPE).T - (65, 75)).sum(-1).T,
        lambda raw: np.stack([imaged(np.zeros(SHAPE)), raw]),
        lambda raw: np.stack(
            [imaged(discs() & (np.arange(SHAPE[1]) < 100)), imaged(discs() & (np.arange(SHAPE[1]) >= 100))]
        ),
    ],
    ids=[
        "holes",
        "NaN",
        "noise",
        "no noise",
        "mild shading",
        "shading",
        "vignetting",
        "an empty channel",
        "two stains",
    ],
)
def test_the_objects_survive_a_poor_image(spoil):
    clean = imaged(discs())
    raw = spoil(clean)
    check_matches(segmented(raw, axes="cyx"[-raw.ndim :]), by_scikit_image(clean), iou=0.75)


def test_balls_that_touch_across_thick_planes_are_split():
    centres = [(14, 20, 20), (32, 22, 20), (24, 44, 40), (24, 44, 58)]
    mask = np.any([ball((48, 64, 76), centre, 10) for centre in centres], axis=0)
    raw = imaged(mask)[::3]
    seeds = np.zeros(raw.shape, int)
    for label, (z, y, x) in enumerate(centres, 1):
        seeds[round(z / 3), y, x] = label
    expected = segmentation.watershed(-ndimage.distance_transform_edt(mask[::3], (3, 1, 1)), seeds, mask=mask[::3])
    check_matches(segmented(raw, axes="zyx", voxel_size=(3, 1, 1)), expected, iou=0.8)


@pytest.mark.parametrize("ndim", [2, 3])
def test_blocks_give_the_objects_of_the_whole(ndim, monkeypatch):
    """Some blocks hold no object, and others only dim ones, so a threshold for each block would differ."""
    balls = [ball((14, 66, 76), np.divide((14, *centre), 2), 5) for centre in CENTRES]
    mask = discs() if ndim == 2 else np.any(balls, axis=0)
    raw = imaged(mask * np.linspace(1, 0.7, mask.shape[-1]))
    whole = segmented(raw, axes="zyx"[-ndim:])
    monkeypatch.setitem(plan.BLOCK, ndim, (7, 32, 40) if ndim == 3 else (32, 32))
    assert whole.max() == len(CENTRES)
    assert same_objects(segmented(raw, axes="zyx"[-ndim:]), whole)


def test_a_large_image_is_measured_on_windows_that_hold_objects(monkeypatch):
    monkeypatch.setattr("affseg.inference.normalise._MAX_VOXELS", 1000)
    monkeypatch.setitem(affseg.inference.threshold._WINDOW, 2, (128, 128))
    raw = imaged(np.pad(discs(), ((0, 260), (0, 240))))
    check_matches(segmented(raw), by_scikit_image(raw))


def test_each_picture_has_its_own_threshold_and_size():
    small, large = imaged(np.pad(discs(0.6), ((0, 52), (0, 60)))), imaged(discs()) // 8
    found = affseg.segment("threshold", np.stack([small, large]), axes="syx")
    assert same_objects(found.read(sample=0), segmented(small))
    assert same_objects(found.read(sample=1), segmented(large))


@pytest.mark.parametrize("slope", [0, 30, 500])
@pytest.mark.parametrize("noise", [0, 0.03])
def test_an_empty_field_has_no_objects(noise, slope):
    assert not segmented(imaged(np.zeros(SHAPE), noise) + np.linspace(0, slope, SHAPE[1])).any()


def test_only_dark_objects_get_a_warning(caplog):
    segmented(imaged(discs()))
    segmented(imaged(ball(SHAPE, (65, 75), 60)))
    assert not caplog.text
    segmented(imaged(~discs()))
    assert "look darker than their background" in caplog.text


def test_one_object_that_fills_most_of_the_picture_is_not_taken_for_uneven_light():
    mask = ball(SHAPE, (65, 75), 60)
    check_matches(segmented(imaged(mask)), mask.astype(int), iou=0.95)


@pytest.mark.parametrize("raw", [np.full(SHAPE, np.nan), np.eye(3), np.ones((1, 40)), np.arange(40.0)[None]])
def test_odd_pictures_are_segmented_without_error(raw):
    assert segmented(raw, axes="yx").shape == raw.shape


def test_the_diameter_decides_what_is_a_speck():
    raw = imaged(discs() | ball(SHAPE, (60, 20), 2))
    assert [segmented(raw, diameter=diameter).max() for diameter in (None, 10)] == [len(CENTRES), len(CENTRES) + 1]


def test_the_slider_and_review_work_on_the_result():
    model = pickle.loads(pickle.dumps(ThresholdModel()))
    result = segment_image(Region(model, affseg.open_image(imaged(discs()))), None, SerialRunner(), NO_MONITOR)
    merged = result.with_threshold(0.1)
    assert (result.count, merged.count) == (len(CENTRES), ndimage.label(discs())[1])
    corrections = Corrections(merged)
    assert ReviewQueue(corrections.current).best().fix is Fix.SPLIT
    corrections.apply(seeded.split(corrections.current, 0, CENTRES[:2]))
    assert corrections.current.count == merged.count + 1


def test_a_job_is_resumed_only_with_the_same_diameter_and_settings():
    models = [ThresholdModel(), ThresholdModel(diameter=20), ThresholdModel().adjusted({"segment.threshold": 0.3})]
    assert len({model.identity for model in models}) == 3
    assert ThresholdModel().identity == models[0].identity


def test_the_command_takes_the_word_unless_a_path_has_that_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("raw.tif", imaged(discs()))
    assert main(["segment", "threshold", "raw.tif", "out.tif", "--diameter", "20"]) == 0
    assert tifffile.imread("out.tif").max() == len(CENTRES)
    with pytest.raises(InputError, match="only on training"):
        segmented("raw.tif", settings={"training.batch": 2})
    (tmp_path / "threshold").mkdir()
    assert main(["segment", "threshold", "raw.tif", "other.tif"]) == 2
    assert "threshold" in capsys.readouterr().err
