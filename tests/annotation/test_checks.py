import numpy as np
import pytest
from training.builders import dense, discs, pair_of

from affseg.annotation.checks import check_labels
from affseg.annotation.survey import Survey
from affseg.progress import NO_MONITOR
from affseg.settings.defaults import choose_settings

from helpers import cells, nuclei


def findings(pair, choices=None):
    survey = Survey([pair], NO_MONITOR)
    facts = survey.facts()
    return {f.kind: f for f in check_labels(survey, facts, choose_settings(facts, choices or {}), NO_MONITOR)}


def only_place(found, kind):
    assert list(found) == [kind]
    ((_, _, voxel),) = found[kind].places
    return voxel


@pytest.mark.parametrize(
    "pair",
    [dense(), dense(nuclei()), pair_of(*discs()), pair_of(*discs((120, 1200), spacing=40, radius=15))],
    ids=["tissue", "nuclei", "discs", "several blocks"],
)
def test_clean_labels_give_no_finding(pair):
    assert not findings(pair)


def test_a_few_objects_with_some_background_give_no_finding():
    raw, labels = discs()
    assert not findings(pair_of(raw, labels * (labels % 7 == 0), np.indices(raw.shape)[0] < 5, sparse=True))


def test_no_background_marked():
    pair = pair_of(*discs(), sparse=True)
    assert list(findings(pair)) == ["no background"]
    assert "has to guess" in findings(pair)["no background"].text
    assert "taken to fill the image" in findings(pair, {"data.objects_fill": True})["no background"].text


def test_one_id_for_separate_objects():
    raw, labels = discs()
    labels[labels == 20] = 10
    assert labels[only_place(findings(pair_of(raw, labels)), "reused")] == 10


def test_an_object_whose_parts_may_join_behind_the_mask_is_not_reused():
    raw, labels = discs()
    assert not findings(pair_of(raw, labels, np.indices(raw.shape)[0] != 16))


def test_an_id_may_be_used_again_in_another_picture_or_on_another_single_plane():
    raw, labels = discs()
    assert not findings(pair_of(np.stack([raw] * 2), np.stack([labels] * 2), axes="syx"))
    planes = np.stack([labels, labels * 0, labels])
    assert list(findings(pair_of(np.stack([raw] * 3), planes, sparse=True))) == ["no background"]


def test_a_speck():
    raw, labels = discs()
    labels[64, 96] = 99
    assert only_place(findings(pair_of(raw, labels)), "specks") == (64, 96)


def test_the_first_touch_of_the_brush_is_no_speck():
    raw, labels = discs()
    labels[64, 96] = 99
    pair = pair_of(raw, labels, labels == 0, sparse=True)
    pair.unfinished = 99
    assert not findings(pair)


def test_a_hole_in_one_object_but_not_a_gap_between_two():
    raw, labels = discs()
    labels[48, 80] = 0
    labels[:, :16][labels[:, :16] == 9] = 99
    labels[48, 15:17] = 0
    assert only_place(findings(pair_of(raw, labels)), "holes") == (48, 80)


def test_all_labels_in_one_corner_lead_to_the_other():
    raw, labels = discs((384, 384))
    labels[96:], labels[:, 96:] = 0, 0
    voxel = only_place(findings(pair_of(raw, labels, np.indices(raw.shape).max(0) < 96)), "corner")
    assert min(voxel) > 192


@pytest.mark.parametrize(("raw", "truth"), [discs(), (-discs()[0], discs()[1]), (cells().raw, cells().labels)])
def test_unpainted_objects_in_labels_that_are_taken_as_complete(raw, truth):
    labels = truth * (truth % 5 == 0)
    places = findings(pair_of(raw, labels))["unpainted"].places
    assert all(truth[voxel] and not labels[voxel] for _, _, voxel in places)
    assert "unpainted" not in findings(pair_of(raw, labels, sparse=True))


def test_blank_planes_in_labels_that_are_taken_as_complete():
    raw, labels = discs()
    planes = np.stack([labels * 0, labels, labels * 0])
    found = findings(pair_of(np.stack([raw] * 3), planes))
    assert not planes[only_place(found, "blank planes")[0]].any()
    assert found["blank planes"].text.startswith("2 planes")


@pytest.mark.parametrize(
    ("kind", "choices", "remedy"),
    [
        ("too large", {"network.depth": 1, "network.stem": (1, 1)}, "more depth"),
        ("too small", {"network.stem": (8, 8)}, "first pooling to 1"),
    ],
)
def test_objects_that_do_not_suit_the_network(kind, choices, remedy):
    found = findings(pair_of(*discs()), choices)
    assert list(found) == [kind]
    assert remedy in found[kind].text
