import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from training.builders import QUICK, RecordedTraining, discs, image_of, same_tensors

import affseg
from affseg import simulation
from affseg.annotation.dots import DotLabels
from affseg.annotation.painting import create_painting
from affseg.blockwise import plan
from affseg.cli.main import main
from affseg.geometry import Box
from affseg.inference.own_model import OwnModel
from affseg.network.devices import CPU
from affseg.network.model import load_model
from affseg.ops.codes import HIDDEN
from affseg.ops.dots import DotScores
from affseg.pipelines.bring_back import bring_back
from affseg.pipelines.count import count_view
from affseg.pipelines.datatypes import TrainingData, View
from affseg.pipelines.pack import pack
from affseg.pipelines.project import open_pair
from affseg.progress import NO_MONITOR, Notice
from affseg.store.project import HoldoutRecord, Project
from affseg.store.snapshots import list_snapshots, read_snapshot
from affseg.training import loop, supervised_loop, verdict
from affseg.training.checkpoints import last_checkpoint
from affseg.training.dot_training_set import DotSurvey, DotValidation, extend_dot_holdout
from affseg.training.events import DotsRead, DotsScored, Stepped

SPOTS, OTHER = simulation.spots((160, 160)), simulation.spots((128, 150), seed=1)
SMALL = QUICK | {"network.width": 8, "network.depth": 2, "training.patch": (32, 32), "training.batch": 4}
#: Of `discs()`.
CENTRES = np.argwhere(np.ones((8, 8))) * 32 + 16


def f1(peaks, truth, tolerance=2):
    is_near = cdist(truth, peaks) <= tolerance
    return 2 * is_near[linear_sum_assignment(is_near, maximize=True)].sum() / (len(truth) + len(peaks))


def train(project, *arguments, steps, settings=SMALL, **options):
    return affseg.train(project, *arguments, steps=steps, settings=settings, device="cpu", **options)


def weights_in(project):
    return last_checkpoint(project / "checkpoints", NO_MONITOR).tensors


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    """A project that has learned `SPOTS` from the command line. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("counter")
    tifffile.imwrite(folder / "spots.tif", SPOTS.raw)
    pd.DataFrame(SPOTS.dots, columns=["y", "x"]).to_csv(folder / "dots.csv", index=False)
    data = ["--raw", str(folder / "spots.tif"), "--dots", str(folder / "dots.csv")]
    settings = [f"--set={key}={value}" for key, value in SMALL.items()]
    assert main(["train", str(folder / "project"), *data, "--steps=100", "--device=cpu", *settings]) == 0
    return folder / "project"


def test_the_command_writes_a_row_for_each_spot_of_another_image(counter, tmp_path, capsys):
    tifffile.imwrite(tmp_path / "other.tif", OTHER.raw)
    command = ["count", str(counter), str(tmp_path / "other.tif"), str(tmp_path / "out.csv"), "--device=cpu"]
    assert main(command) == 0
    table = pd.read_csv(tmp_path / "out.csv")
    assert list(table) == ["y", "x"]
    assert f1(table, OTHER.dots) > 0.9
    assert f"Wrote {len(table)} dots" in capsys.readouterr().out
    assert main(command) == 2
    assert "Held-back dots:" in (counter / "status.json").read_text()


def test_blocks_and_views_give_the_dots_of_the_whole(counter, monkeypatch):
    whole = affseg.count(counter, OTHER.raw)
    box = Box((20, 33), (90, 101))
    seen = count_view(OwnModel(load_model(counter, CPU)), View(image_of(OTHER.raw), 0, box), NO_MONITOR)
    assert seen.peaks.tolist() == [row for row in whole.to_numpy().tolist() if box.contains(row)]
    density = affseg.predict(counter, OTHER.raw).read()
    np.testing.assert_allclose(seen.values[None], density[:, *box.slices], atol=1e-5)
    monkeypatch.setitem(plan.BLOCK, 2, (37, 41))
    pd.testing.assert_frame_equal(affseg.count(counter, OTHER.raw), whole)


def test_pictures_and_files_are_told_apart(counter, tmp_path):
    alone = affseg.count(counter, OTHER.raw)
    stack = affseg.count(counter, np.stack([0 * OTHER.raw, OTHER.raw]), axes="syx")
    assert stack.to_numpy().tolist() == [[1, *row] for row in alone.to_numpy().tolist()]
    for name in ("=a.tif", "b.tif"):
        tifffile.imwrite(tmp_path / name, OTHER.raw)
    affseg.count(counter, tmp_path / "*.tif", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["file"].value_counts().to_dict() == dict.fromkeys(
        ("'=a.tif", "b.tif"), len(alone)
    )


def test_a_magnified_image_is_counted_at_the_scale_of_training(counter):
    model = load_model(counter, CPU)
    peaks = affseg.count(model, ndimage.zoom(OTHER.raw, 2, order=1), diameter=2 * model.info.diameter)
    assert f1(peaks / 2, OTHER.dots) > 0.85


def test_a_model_says_why_it_cannot_segment_or_count(counter, tmp_path):
    with pytest.raises(affseg.InputError, match="cannot outline"):
        affseg.segment(counter, OTHER.raw, tmp_path / "objects.zarr")
    assert not list(tmp_path.iterdir())
    for model in ("general", "threshold"):
        with pytest.raises(affseg.InputError, match="has not learned from dots"):
            affseg.count(model, OTHER.raw)


@pytest.mark.parametrize("name", ["model.safetensors", "model.zip"])
def test_an_exported_model_counts_the_same(counter, tmp_path, name):
    assert main(["export", str(counter), str(tmp_path / name)]) == 0
    pd.testing.assert_frame_equal(affseg.count(tmp_path / name, OTHER.raw), affseg.count(counter, OTHER.raw))


def test_repeating_the_call_resumes_and_other_dots_replace_the_first(tmp_path):
    once, twice = tmp_path / "once", tmp_path / "twice"
    train(once, SPOTS.raw, dots=SPOTS.dots, steps=6)
    train(twice, SPOTS.raw, dots=SPOTS.dots, steps=3)
    train(twice, SPOTS.raw, dots=SPOTS.dots.tolist(), steps=3)
    assert same_tensors(weights_in(once), weights_in(twice))
    train(twice, SPOTS.raw, dots=SPOTS.dots[:-5], steps=1)
    project = Project(twice)
    (record,) = project.manifest.training
    assert len(DotLabels(project).on(open_pair(project, record)).points(0)) == len(SPOTS.dots) - 5
    assert (twice / "earlier/dots-image.json").read_bytes() == (once / "annotations/dots/image.json").read_bytes()


def test_dots_that_the_network_cannot_take_leave_the_project_as_it_was(counter, tmp_path):
    project = shutil.copytree(counter, tmp_path / "project")
    volume = simulation.spots((8, 48, 48))
    with pytest.raises(affseg.InputError, match="same dimensions"):
        train(project, volume.raw, dots=volume.dots, steps=1)
    assert {path.name for path in (project / "annotations").iterdir()} == {"image.zarr", "dots"}


def test_a_packed_copy_trains_alike_and_its_model_comes_back(tmp_path):
    raw = np.pad(SPOTS.raw, [(0, 0), (0, 600)], "reflect")
    mask = np.zeros(raw.shape, np.uint8)
    mask[:, :160] = 1
    train(tmp_path / "home", raw, dots=SPOTS.dots, mask=mask, steps=2)
    home = Project(tmp_path / "home")
    data = TrainingData([open_pair(home, record) for record in home.manifest.training])
    pack(home, data, home.manifest.choices, tmp_path / "packed", NO_MONITOR, network=True)
    train(tmp_path / "home", steps=2)
    train(tmp_path / "packed", steps=2)
    assert same_tensors(weights_in(tmp_path / "home"), weights_in(tmp_path / "packed"))
    train(tmp_path / "packed", steps=1)
    assert bring_back(home, data, {}, tmp_path / "packed", NO_MONITOR) == 5


def test_a_volume_is_counted_after_dots_in_a_box_of_a_few_planes(tmp_path):
    learned, other = (simulation.spots(shape, seed) for seed, shape in enumerate([(12, 128, 128), (16, 64, 64)]))
    mask = np.zeros(learned.raw.shape, np.uint8)
    mask[4:8] = 1
    settings = SMALL | {"training.patch": (8, 24, 24), "training.batch": 2}
    model = train(tmp_path, learned.raw, dots=learned.dots, mask=mask, axes="zyx", steps=80, settings=settings)
    table = affseg.count(model, other.raw, axes="zyx")
    assert list(table) == ["z", "y", "x"]
    assert f1(table, other.dots) > 0.8


@pytest.fixture
def painting(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_REPORT_SECONDS", 0)
    monkeypatch.setattr(supervised_loop, "_EDIT_SECONDS", 0)
    (project := Project(tmp_path)).update()
    return create_painting(project.annotations / "image.zarr", image_of(discs()[0]), None, NO_MONITOR)


def dot_box(dotted, box):
    dotted.edit(0, add_dots=filter(box.contains, CENTRES), add_boxes=[box])


def test_the_density_is_known_in_boxes_and_around_dots(painting, tmp_path):
    labels = DotLabels(Project(tmp_path))
    dot_box(labels.on(painting.pair), Box((0, 0), (64, 96)))
    labels.on(painting.pair).edit(0, add_dots=[(208, 208)])
    (pair,) = DotSurvey(labels, [painting.pair]).pairs
    codes = pair.read_codes(pair.raw.box, 0)
    assert np.array_equal(pair.read_codes(pair.raw.box.grow(5), 0), np.pad(codes, 5, constant_values=HIDDEN))
    assert (codes[16, 48], codes[208, 208], codes[32, 32], codes[0, 0]) == (1000, 1000, 0, 0)
    assert 0 < codes[208, 212] < 1000
    assert codes[63, 32] == codes[100, 100] == codes[208, 224] == HIDDEN


def test_training_on_dots_alone_follows_edits_and_waits_while_there_are_none(painting, tmp_path):
    labels, first, second = DotLabels(Project(tmp_path)), Box((0, 0), (64, 64)), Box((128, 128), (256, 256))
    dotted = labels.on(painting.pair)
    dotted.edit(0, add_dots=CENTRES[:1])
    choices = {"snapshots.interval": 100}
    training = RecordedTraining(tmp_path, painting.pair, choices, steps=8, paintings=[painting], dots=labels)
    with pytest.raises(affseg.InputError, match="nothing to learn"):
        training.run()
    dot_box(dotted, first)
    drawn = []

    def react(event):
        if isinstance(event, Stepped):
            drawn.append(set(training.control.live.sampler.spots.rows[:, 2] >= 100))
            if event.point.step == 3:
                dotted.edit(0, remove_boxes=[first])
                training.control.snapshot()
        elif isinstance(event, Notice) and "Nothing is left" in event.text:
            dotted.edit(0, remove_dots=dotted.points(0))
            dot_box(dotted, second)

    training.run(react)
    assert [event.dots for event in training.events_of(DotsRead)] == [4, 4, 16]
    assert drawn == [{False}] * 3 + [{True}] * 5
    assert training.model.info.dots.threshold == training.events_of(DotsScored)[-1].threshold
    snapshot = read_snapshot(list_snapshots(training.project.snapshots)[-1])
    assert list(snapshot.outputs) == ["density"]
    tops = np.argwhere(snapshot.outputs["density"].target[0, 0] == 1) + snapshot.place.box.start
    assert tops.tolist() == [dot for dot in dotted.points(0).tolist() if snapshot.place.box.contains(dot)] != []


def test_one_network_learns_objects_and_the_dots_that_are_set_meanwhile(painting, tmp_path):
    painting.ids[:64, :] = discs()[1][:64]
    labels = DotLabels(Project(tmp_path))
    choices = {"network.width": 8, "training.patch": (48, 48), "snapshots.interval": 100}
    training = RecordedTraining(tmp_path, painting.pair, choices, steps=60, paintings=[painting], dots=labels)

    def react(event):
        if isinstance(event, Stepped) and event.point.step == 2:
            dot_box(labels.on(painting.pair), Box((128, 0), (256, 128)))

    model = training.run(react).model
    assert (model.info.can_segment, model.info.can_count) == (True, True)
    assert f1(affseg.count(model, discs()[0]), CENTRES, tolerance=5) > 0.9
    maps = read_snapshot(list_snapshots(training.project.snapshots)[-1], "batch").outputs
    assert maps["density"].gradient.any()
    assert maps["affinities"].gradient.any()


def test_a_counting_project_learns_to_segment_once_it_has_labels(tmp_path):
    raw, labels = discs()
    assert not train(tmp_path, raw, dots=CENTRES, steps=2).info.can_segment
    info = train(tmp_path, raw, labels, steps=2).info
    assert (info.can_segment, info.can_count, info.step) == (True, True, 4)


def test_cells_keep_their_side_of_the_split_as_dots_are_added():
    cells = [(0, 0, y, x) for y in range(8) for x in range(8)]
    few = extend_dot_holdout(HoldoutRecord(cell=(32, 32)), cells[:10], cells[:10], 0.15)
    more = extend_dot_holdout(few, cells, cells, 0.15)
    assert (few.held, len(more.held)) == ((), 10)
    assert {*few.trained} <= {*more.trained}
    assert extend_dot_holdout(more, cells, cells, 0.15) == more
    assert (
        extend_dot_holdout(more, more.held[:1], cells, 0.15).held
        == extend_dot_holdout(more, cells, cells, 0).held
        == ()
    )


@pytest.mark.parametrize(
    ("held_back", "learned", "words"),
    [
        ((0, 0, 0), (20, 20, 0), "No score yet"),
        ((8, 7, 1), (50, 50, 0), "7 of 8 found, 1 extra. That is only a rough idea."),
        ((30, 9, 20), (150, 60, 90), "Do not trust the count"),
    ],
)
def test_the_verdict_says_how_far_to_trust_the_count(held_back, learned, words):
    result = DotValidation(0.25, DotScores(*held_back), DotScores(*learned))
    assert words in verdict.on_dots(result, verdict.Trend.UNCLEAR, step=500)
