import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from training.builders import RecordedTraining, at_step, dense, discs, image_of, pair_of
from training.mistakes import mistakes_among, with_mistakes
from training.projects import marked_project, two_kinds

import affseg
from affseg.annotation.voxel_classes import ClassLabels
from affseg.geometry import Box
from affseg.inference.own_model import OwnModel
from affseg.network.unet import UNet
from affseg.pipelines.inspection import find_high_losses
from affseg.progress import NO_MONITOR
from affseg.store.curves import CurvePoint, append_point, read_curves, rewind_curves, steps_of_label_changes
from affseg.store.project import Project
from affseg.store.snapshots import Place, list_snapshots, read_contents, read_snapshot
from affseg.training import loop
from affseg.training.events import SnapshotTaken
from affseg.training.sampler import held_boxes

from helpers import TINY, cells, nuclei

AT_THE_END = {"snapshots.interval": 1000}


def all_places(path):
    return [read_snapshot(path, place) for place in read_contents(path).places]


def test_the_same_places_are_followed_through_a_resumed_training_and_held_back_ones_are_never_learned(tmp_path):
    pair = pair_of(*discs())
    for seed in (0, 1):
        project = RecordedTraining(tmp_path, pair, AT_THE_END | {"training.seed": seed}, steps=1).run().project
    first, last = map(read_contents, list_snapshots(project.snapshots))
    assert (first.step, last.step, first.places) == (1, 2, last.places)
    assert [place.kind for place in last.places] == ["learned"] * 2 + ["held back"] * 2
    is_held = np.zeros(pair.raw.shape, bool)
    for _, _, box in held_boxes(project.manifest.held_back):
        is_held[box.slices] = True
    for snapshot in all_places(list_snapshots(project.snapshots)[-1]):
        held, known = is_held[snapshot.place.box.slices], snapshot.outputs["foreground"].weights[0, 0] > 0
        np.testing.assert_array_equal(known, held if snapshot.place.kind == "held back" else ~held)
        assert known.any()


def test_separate_validation_data_is_shown_on_its_own_image(tmp_path):
    training, validation = dense(cells()), dense(cells(1))
    run = RecordedTraining(tmp_path, training, AT_THE_END, steps=1, validation=[validation]).run()
    *_, snapshot = all_places(run.events_of(SnapshotTaken)[-1].path)
    assert (snapshot.place.kind, snapshot.place.find([training.raw, validation.raw])) == ("held back", 1)
    np.testing.assert_array_equal(snapshot.labels[0, 0], cells(1).labels[snapshot.place.box.slices])


def test_a_place_finds_its_image_by_its_voxels_whatever_the_order():
    first, second = image_of(cells().raw), image_of(cells(1).raw)
    place = Place.of("learned", 0, first, 0, Box((8, 8), (40, 40)))
    others = [image_of(nuclei().raw), image_of(cells().raw[:20]), second]
    assert (place.find([first, first]), place.find([*others, first]), place.find(others)) == (0, 3, None)


@pytest.mark.parametrize("specimen", [cells, nuclei])
def test_the_batch_is_the_one_that_the_network_was_given(tmp_path, monkeypatch, specimen):
    given, forward = [], UNet.forward

    def spy(network, raw, *rest):
        if network.boundary_head.weight.requires_grad:
            given.append(raw.clone())
        return forward(network, raw, *rest)

    monkeypatch.setattr(UNet, "forward", spy)
    run = RecordedTraining(tmp_path, dense(specimen()), AT_THE_END | {"validation.share": 0}, steps=3).run()
    batch = read_snapshot(run.events_of(SnapshotTaken)[-1].path, "batch")
    np.testing.assert_array_equal(batch.raw, given[-1].half())
    for maps in batch.outputs.values():
        assert maps.gradient[maps.weights > 0].any()
        assert not maps.gradient[maps.weights == 0].any()


def test_classes_have_their_marks_as_targets_in_places_and_in_the_batch(tmp_path):
    painting, classes = marked_project(tmp_path)
    run = RecordedTraining(tmp_path, painting.pair, AT_THE_END, steps=1, classes=classes).run()
    path = run.events_of(SnapshotTaken)[-1].path
    snapshot = read_snapshot(path)
    maps, marks = snapshot.outputs["classes"], classes.marks_on(painting.pair).read_codes(snapshot.place.box, 0)
    assert maps.channel_names == ("class: ground", "class: plain", "class: striped")
    np.testing.assert_array_equal(maps.weights[0, 0] > 0, marks > 0)
    np.testing.assert_array_equal(
        maps.target[0].argmax(0)[marks > 0], two_kinds()[2][snapshot.place.box.slices][marks > 0]
    )
    batch = read_snapshot(path, "batch").outputs
    assert [bool(patch.any()) for patch in batch["classes"].weights] == [False, False, True, True]
    assert [bool(patch.any()) for patch in batch["affinities"].weights] == [True, True, False, False]


def test_a_snapshot_on_demand_adds_the_labels_nearest_to_the_view(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_REPORT_SECONDS", 0)
    run = RecordedTraining(tmp_path, pair_of(*discs()), AT_THE_END | {"validation.share": 0}, steps=3)
    run.control.focus = (0, 0, Box((200, 10), (250, 60)))
    run.run(at_step(1, run.control.snapshot))
    asked, final = (read_contents(event.path).places[-1] for event in run.events_of(SnapshotTaken))
    assert (asked.kind, asked.box.contains((225, 35)), final) == ("view", True, asked)


def test_snapshots_of_format_1_open_with_all_their_arrays(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "release" / "format-1.zip", tmp_path)
    path = list_snapshots(tmp_path / "project" / "snapshots")[-1]
    snapshot, stored = read_snapshot(path), zarr.open_group(path, mode="r")
    affinities, descriptors = snapshot.outputs["affinities"], snapshot.outputs["descriptors"]
    found = {"raw": snapshot.raw, "labels": snapshot.labels, "affinities": affinities.prediction}
    found |= {name: getattr(affinities, name) for name in ("target", "weights", "gradient")}
    found |= {"descriptors": descriptors.prediction, "target_descriptors": descriptors.target}
    assert sorted(found) == sorted(stored.attrs["arrays"])
    for name, array in found.items():
        np.testing.assert_array_equal(array[0], stored[f"{name}/0"][...])
    assert snapshot.place.box.start == tuple(stored.attrs["start"])


def test_a_snapshot_whose_parts_do_not_fit_is_refused(tmp_path):
    path = RecordedTraining(tmp_path, choices=AT_THE_END, steps=1).run().events_of(SnapshotTaken)[-1].path
    attributes = zarr.open_group(path / "place-1", mode="r+").attrs
    whole = dict(attributes)
    for damage in ({"outputs": {"affinities": ["one"]}}, {"offsets": [[1, 2, 3]]}, {"arrays": ["raw"]}):
        attributes.update(whole | damage)
        with pytest.raises(affseg.InputError, match="do not fit together"):
            read_snapshot(path)


def test_the_validation_loss_is_that_of_training_on_other_labels(tmp_path):
    raw, labels = discs()
    plain = {f"augment.{name}": False for name in ("rotation", "zoom", "elastic", "noise", "blur")}
    losses = {}
    for name, other in (("alike", raw), ("inverted", 1 - raw)):
        run = RecordedTraining(
            tmp_path / name, pair_of(raw, labels), plain, steps=40, validation=[pair_of(other, labels)]
        )
        last = read_curves(run.run().project.curves_path)[-1]
        losses[name] = last.validation_loss
    assert losses["alike"] < 1.3 * last.loss < losses["inverted"]


def test_the_curves_of_format_1_are_continued_and_mark_where_the_labels_changed(tmp_path):
    path = tmp_path / "curves.csv"
    path.write_text("step,seconds,loss,learning_rate,ap50,voi\n1,0.5,2,0.01,,\n2,1,1.5,0.01,0.5,1\n")
    rewind_curves(path, 2)
    for step, checksum in ((3, 2**32 - 1), (4, 2**32 - 1), (5, 2**32 - 2)):
        append_point(path, CurvePoint(step, 0, 1, 0, labels_checksum=checksum))
    points = read_curves(path)
    assert (points[1].ap50, math.isnan(points[1].validation_loss), steps_of_label_changes(points)) == (0.5, True, [4])


def test_mistakes_in_the_labels_are_among_the_five_places_of_highest_loss(tmp_path):
    specimen = cells(shape=(256, 256))
    labels, mistakes = with_mistakes(specimen.labels, seed=0)
    settings = TINY | {"network.width": 12}
    model = affseg.train(tmp_path, specimen.raw, labels, steps=120, device="cpu", settings=settings)
    found = find_high_losses(
        OwnModel(model), [pair_of(specimen.raw, labels)], ClassLabels(Project(tmp_path)), NO_MONITOR
    )
    assert len(mistakes_among([place.voxel for place in found.places[:5]], mistakes)) >= 2
    assert found.searched == 1
    assert all(place.snapshot.place.box.contains(place.voxel) for place in found.places)
