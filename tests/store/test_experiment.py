"""Which files make a picture, and which condition it has."""

import itertools
import pickle
import shutil

import numpy as np
import pytest
import tifffile

from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.inference.identity import identity_of
from affseg.pipelines.datatypes import TrainingData
from affseg.pipelines.project import MissingImage, open_pair, record_data, relocate
from affseg.progress import NO_MONITOR
from affseg.store.experiment import find_experiment
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project
from affseg.store.saving import save

GUID = "E78EB128-BD0D-4D94-A6AD-3FF28BB1B10"
STAINS = ("DAPI", "GFP")


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, data)


def found(folder, names):
    """The experiment of empty files, since only names count."""
    for name in names.split() if isinstance(names, str) else names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return find_experiment(folder)


# w is the well B02 or B03, f the field, and t, z and c count from 1.
@pytest.mark.parametrize(
    ("template", "conditions"),
    [
        ("p/TimePoint_{t}/ZStep_{z}/plate 7_B0{w}_s{f}_w{c}" + GUID + "{t}.TIF", "B02 B03"),
        ("plate_B0{w}_s{f}_w{c}.TIF", "B02 B03"),
        ("Images/r02c0{w}f0{f}p0{z}-ch{c}sk{t}fk1fl1.tiff", "B02 B03"),
        ("CV8000-2C-3W_B0{w}_T000{t}F00{f}L01A0{a}Z0{z}C0{c}.tif", "B02 B03"),
        ("W000{w}F000{f}T000{t}Z00{z}C{c}.tif", "W02 W03"),
        ("B - 0{w}(fld {f} wv {stain} - {stain} z {z} time {t} - {t}00 ms).tif", "B02 B03"),
        ("B - {w}(fld {f} wv {stain} - {stain}).tif", "B02 B03"),
        ("B{w}_02_{c}_{f}Z{z}_{stain}_00{t}.tif", "B02 B03"),
        ("scan_Plate_R_p0{t}_z0{z}_0_B0{w}f0{f}d{c}.TIF", "B02 B03"),
        ("MFGTMP_150_B0{w}f0{f}d{c}.TIF", "B02 B03"),
        ("VID12_B{w}_{f}_0{t}d04h00m.tif", "B02 B03"),
        ("{stain}_B{w}_{f}_2024y01m0{t}d_12h30m.tif", "B02 B03"),
        ("B{w}--W0001{w}--P0000{f}--Z0000{z}--T0000{t}--{stain}.tif", "B02 B03"),
        ("plate {f}/x_B0{w}_w{c}.tif", "plate 1/B02,plate 1/B03,plate 2/B02,plate 2/B03"),
        ("dose{w}/x_B0{f}_w{c}.tif", "dose2 dose3"),
        ("dose{w}/Project_Series00{f}_t0{t}_z0{z}_ch0{c}.tif", "dose2 dose3"),
        ("dose{w}/Snap-1_s{f}t{t}z{z}c{c}_ORG.tif", "dose2 dose3"),
        ("dose{w}/Pos{f}/img_channel00{c}_position00{f}_time00000000{t}_z00{z}.tif", "dose2 dose3"),
        ("dose{w}/Pos{f}/img_00000000{t}_{stain}_00{z}.tif", "dose2 dose3"),
        ("dose{w}/cells_w{c}{stain}_s{f}_t{t}.TIF", "dose2 dose3"),
        ("dose{w}/Image_XY0{f}_Z00{z}_CH{c}.tif", "dose2 dose3"),
        ("dose{w}/C{c}-cell {f}.tif", "dose2 dose3"),
        ("dose{w}/cell{f}_T0{t}_Z0{z}_C0{c}.tif", "dose2 dose3"),
        ("dose{w}/GFP-actin_{f}_{stain}.tif", "dose2 dose3"),
        ("dose{w}/cell{f}{stain}.tif", "dose2 dose3"),
        ("dose{w}/mouse_c{f}_{stain}.tif", "dose2 dose3"),
        ("dose{w}/mouse_w{f}_ch{c}.tif", "dose2 dose3"),
        ("dose{w}/c{f}_image_c{c}.tif", "dose2 dose3"),
        ("dose{w}/C{f}_C2C12_c{c}.tif", "dose2 dose3"),
        ("dose{w}/C{f}_image_{laser}_ch{c}.tif", "dose2 dose3"),
        ("dose{w}/cell{f}_c{c}_{stain}.tif", "dose2 dose3"),
        ("dose{w}/cell{f}_{antibody}.tif", "dose2 dose3"),
        ("dose{w}/cell{f}_{laser}.tif", "dose2 dose3"),
        ("dose{w}/{stain}/{f}.tif", "dose2 dose3"),
        ("dose{w}/stack {f}/z{z}.tif", "dose2 dose3"),
        ("dose{w}/image{f}.tif", "dose2 dose3"),
    ],
)
def test_each_file_lands_in_its_place(tmp_path, template, conditions):
    has_channels = any(f"{{{word}}}" in template for word in ("c", "stain", "antibody", "laser"))
    times, planes, channels = ([9, 10] if "sk{t}" in template else [1, 2]), [1, 2], [1, 2][: 1 + has_channels]
    times, planes = times[: 1 + ("{t}" in template)], planes[: 1 + ("{z}" in template)]
    expected = []
    for w, f in itertools.product((2, 3), (1, 2)):
        values = 1000 * w + 100 * f + np.arange(len(times) * len(channels) * len(planes), dtype=np.uint16)
        values = values.reshape(len(times), len(channels), len(planes))
        expected.append(values.tolist())
        for (time, c, z), value in np.ndenumerate(values):
            words = {"stain": STAINS[c], "antibody": ("DAPI", "Ki67")[c], "laser": (405, 488)[c]}
            name = template.format(w=w, f=f, t=times[time], z=z + 1, c=c + 1, a=2 - c, **words)
            write(tmp_path / name, np.full((5, 6), value))
    experiment = find_experiment(tmp_path)
    images = [picture.open() for picture in experiment.pictures]
    read = [[im.read(None, n)[..., 0, 0].reshape(im.channels, -1).tolist() for n in range(im.samples)] for im in images]
    assert sorted(read) == expected
    assert sorted({p.condition for p in experiment.pictures}) == conditions.split("," if "," in conditions else " ")
    assert len({picture.stem for picture in experiment.pictures}) == 4
    assert not experiment.incomplete
    assert not experiment.left_out
    if "{stain}" in template and "- {stain}" not in template:
        assert images[0].channel_names == STAINS


@pytest.mark.parametrize(
    ("names", "is_unsure"),
    [
        ("img001.tif img002.tif img003.tif", False),
        (" ".join(f"img_{n}.tif" for n in range(400, 490)), False),
        ("x_C01.tif x_C02.tif x_C03.tif", False),
        ("x_B1.tif x_C1.tif x_C2.tif", False),
        ("mouse_ID1.tif mouse_ID2.tif label-free.tif", False),
        ("GFP/1.tif mCherry/1.tif GFP/2.tif mCherry/2.tif", False),
        ("t1/a.tif t2/a.tif", False),
        ("a_s1.tif a_s2.tif", False),
        ("with_thumbs/a.tif other/a.tif", False),
        ("c1.tif c2.tif c3.tif", True),
        ("t1.tif t2.tif", True),
        ("a_T1.tif a_T2.tif", True),
        ("a_t0.tif a_t24.tif a_t48.tif", True),
        ("mouse_slice1.tif mouse_slice2.tif", True),
        ("wt_c1.tif wt_c2.tif ko_c1.tif ko_c2.tif ko_c3.tif", True),
        (" ".join(f"wt_c{n}.tif" for n in range(1, 13)), True),
        ("m_w4.tif m_w8.tif", True),
        ("T24_a.tif T25_a.tif", True),
        ("GFP_1.tif mCherry_1.tif GFP_2.tif mCherry_2.tif", True),
        ("1_GFP.tif 1_WT.tif 2_GFP.tif 2_WT.tif", True),
        ("1_DAPI.tif 1_unstained.tif 2_DAPI.tif 2_unstained.tif", True),
    ],
)
def test_names_that_may_mean_something_else_stay_apart(tmp_path, names, is_unsure):
    experiment = found(tmp_path, names)
    assert sorted(picture.name for picture in experiment.pictures) == sorted(names.split())
    assert ("taken for separate pictures" in " ".join(experiment.describe())) == is_unsure


def test_stains_group_only_the_files_that_have_them(tmp_path):
    experiment = found(tmp_path, "a_DAPI.tif a_GFP.tif b_dapi.tif b_gfp.tif scan_left.tif scan_right.tif")
    assert [picture.name for picture in experiment.pictures] == ["a", "b", "scan_left.tif", "scan_right.tif"]
    constructs = found(tmp_path / "more", "a_GFP_c1.tif a_GFP_c2.tif a_RFP_c1.tif a_RFP_c2.tif")
    assert [picture.name for picture in constructs.pictures] == ["a_GFP", "a_RFP"]


def test_what_is_no_picture_is_left_out_and_named(tmp_path):
    save(as_labels(np.ones((8, 8), np.uint16)), tmp_path / "out" / "a.tif")
    Project(tmp_path / "project").update()
    (tmp_path / "DMSO").mkdir()
    extras = (
        f"a_c1_thumb{GUID}1.tif a_masks.tif labels/a.tif a_overlay.tif a_c1+2.tif a.tif ._a_c1.tif RoiSet.zip x.txt"
    )
    names = [f"DMSO/{name}" for name in f"a_c1.tif a_c2.tif {extras}".split()]
    experiment = found(tmp_path, [*names, "project/data/b.tif", "m_MMStack_Pos0.ome.tif", "m_MMStack_Pos0_1.ome.tif"])
    assert [(p.name, p.condition) for p in experiment.pictures] == [
        ("DMSO/a", "DMSO"),
        ("m_MMStack_Pos0.ome.tif", tmp_path.name),
    ]
    assert {kind.split()[0]: len(files) for kind, files in experiment.left_out.items()} == {
        "results": 2,
        "thumbnails": 1,
        "labels": 2,
        "overlays": 3,
        "continuations": 1,
    }
    assert "DMSO/a_masks.tif" in " ".join(experiment.describe())


def test_a_picture_that_lacks_a_file_is_not_put_together(tmp_path):
    names = {f"{field}_z{z}_ch{c}.tif" for field in "abc" for z in (1, 2) for c in (1, 2)}
    names -= {"b_z1_ch1.tif", "b_z2_ch1.tif", "c_z2_ch1.tif"}
    experiment = found(tmp_path, names)
    assert [picture.name for picture in experiment.pictures] == ["a"]
    reasons = {picture.name: picture.reason for picture in experiment.incomplete}
    assert "the channel 1" in reasons["b"]
    assert "plane 2, channel 1" in reasons["c"]
    assert "not evenly numbered" in found(tmp_path / "gap", "a_z1.tif a_z2.tif a_z4.tif").describe()[-1]
    assert "same channel" in found(tmp_path / "twice", "a_z1.tif a_z01.tif a_z2.tif").incomplete[0].reason


def test_the_grouping_is_described_and_can_be_changed(tmp_path):
    experiment = found(tmp_path, [f"{drug}_{n}_ch{c}.tif" for drug in ("DMSO", "drug") for n in (1, 2) for c in (1, 2)])
    assert experiment.describe() == [
        f"4 pictures from 8 files, in 1 condition: {tmp_path.name} (4).",
        "Files that differ in ch1, ch2 are the channels of one picture.",
    ]
    drug, number, channel = experiment.parts
    assert [(part.title, part.role) for part in (drug, number)] == [("DMSO, drug", "picture"), ("1, 2", "picture")]
    changed = experiment.regrouped({drug.key: "condition", number.key: "plane", channel.key: "picture"})
    assert [(p.name, p.condition, p.source.files.axes) for p in changed.pictures] == [
        (f"{drug}_ch{c}", drug, "z") for drug in ("DMSO", "drug") for c in (1, 2)
    ]
    with pytest.raises(InputError, match="Did you mean 'plane'"):
        experiment.regrouped({number.key: "planes"})


@pytest.mark.parametrize(
    ("names", "shapes", "fault"),
    [
        ("a_c1 a_c2", [(8, 9), (8, 10)], "their shapes"),
        ("a_c1 a_c2", [(2, 8, 9)] * 2, "several channels itself"),
        ("a_z1 a_z2", [(7, 8, 9)] * 2, "several planes itself"),
    ],
)
def test_files_that_cannot_be_what_they_are_named_are_refused(tmp_path, names, shapes, fault):
    for name, shape in zip(names.split(), shapes, strict=True):
        write(tmp_path / f"{name}.tif", np.zeros(shape, np.uint8))
    with pytest.raises(InputError, match=fault):
        find_experiment(tmp_path).pictures[0].open()


def test_channels_that_were_exported_in_colour_are_one_each(tmp_path):
    values = np.random.default_rng(0).integers(0, 255, (2, 8, 9), np.uint8)
    for name, plane, colour in zip(STAINS, values, ((0, 0, 1), (0, 1, 0)), strict=True):
        write(tmp_path / f"a_{name}.tif", plane[..., None] * np.uint8(colour))
    image = find_experiment(tmp_path).pictures[0].open()
    np.testing.assert_array_equal(image.read(), values)
    assert image.channel_names == STAINS


def test_a_project_keeps_a_picture_of_several_files_and_finds_it_when_it_has_moved(tmp_path):
    values = np.random.default_rng(0).integers(0, 255, (2, 8, 9), np.uint8)
    for name, plane in zip(STAINS, values, strict=True):
        write(tmp_path / "here" / f"a_{name}.tif", plane)
    write(tmp_path / "labels.tif", np.ones((8, 9), np.uint8))
    image = find_experiment(tmp_path / "here").pictures[0].open()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(as_image(image, image.source))).read(), values)
    project = Project(tmp_path / "project")
    record_data(project, TrainingData([Pair(image, as_labels(tmp_path / "labels.tif"), None)]), NO_MONITOR)
    shutil.move(tmp_path / "here", tmp_path / "there")
    with pytest.raises(MissingImage) as missing:
        open_pair(project, project.manifest.training[0])
    with pytest.raises(InputError, match=r"a_DAPI\.tif"):
        relocate(project, missing.value.reference, tmp_path / "labels.tif")
    relocate(project, missing.value.reference, tmp_path / "there" / "a_DAPI.tif")
    moved = open_pair(project, Project(project.folder).manifest.training[0]).raw
    np.testing.assert_array_equal(moved.read(), values)

    before = identity_of(moved)
    write(tmp_path / "there" / "a_GFP.tif", values[1].astype(np.uint16))
    assert identity_of(moved) != before
    assert "files" not in ImageSpec().model_dump()
