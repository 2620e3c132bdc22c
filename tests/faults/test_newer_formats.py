"""What a newer version has stored is refused with a sentence, and stays as it is."""

import json
import re

import pytest
from faults.disk import contents
from faults.user import User

import affseg
from affseg.cli.main import main
from affseg.errors import InputError
from affseg.store import unfinished

NEWER = {"format_version": 9, "novelty": True}


def make_newer(path):
    """Only the version is raised, in place, which works for the header of a safetensors file too."""
    content = path.read_bytes()
    place = re.search(rb"format_version\D+", content).end()
    path.write_bytes(content[:place] + b"9" + content[place + 1 :])


@pytest.mark.parametrize(("text", "said"), [(json.dumps(NEWER), "newer"), ('{"format_ver', "damaged")])
def test_nothing_touches_a_project_whose_manifest_cannot_be_used(lab, capsys, text, said):
    project, raw = lab / "project", lab / "raw.zarr"
    (project / "project.json").write_text(text)
    before = contents(lab)
    with pytest.raises(InputError, match=said):
        User(lab)
    for command in (
        ["train", project, "--steps", "1"],
        ["pretrain", project, "--raw", raw, "--seconds", "1"],
        ["segment", project, raw, lab / "new.zarr"],
        ["export", project, lab / "new.safetensors"],
    ):
        assert main(list(map(str, command))) == 2
        assert said in capsys.readouterr().err.replace(str(lab), "")
    assert contents(lab) == before


def test_newer_classes_of_voxels(lab):
    (lab / "project" / "annotations" / "classes.json").write_text(json.dumps(NEWER))
    before = contents(lab)
    # A second time, since a refusal must not keep the lock.
    for _ in range(2):
        with pytest.raises(InputError, match="made by a newer"):
            User(lab)
    assert contents(lab) == before


def test_newer_classes_of_objects(lab):
    (path := lab / "project" / "review" / "classes" / "clicks.json").parent.mkdir(parents=True)
    path.write_text(json.dumps(NEWER))
    before = contents(lab)
    with User(lab) as user, pytest.raises(InputError, match="made by a newer"):
        user.classes.add_class("dividing")
    assert contents(lab) == before


@pytest.mark.parametrize("name", ["best.safetensors", "step-*.safetensors"])
def test_a_newer_network_is_not_trained_over(lab, name):
    make_newer(max(lab.rglob(name)))
    before = contents(lab)
    with pytest.raises(InputError, match="made by a newer"):
        affseg.train(lab / "project", steps=1, device="cpu")
    assert contents(lab) == before


@pytest.mark.parametrize("name", ["segmentation.json", "corrections.json"])
def test_a_newer_result(lab, name):

    make_newer(path := next(lab.rglob(name)))
    before = contents(path.parent)
    with User(lab) as user:
        user.session.data.show(user.picture)
        user.wait(lambda: user.log.errors or user.objects.fault)
        assert "made by a newer" in (user.objects.fault or user.log.errors[0])
        user.segment()
    assert contents(path.parent) == before


def test_newer_unfinished_work_is_not_started_afresh(lab):
    unfinished.mark(folder := unfinished.folder_for(lab / "new.zarr"), "job")
    make_newer(next(folder.iterdir()))
    before = contents(lab)
    with pytest.raises(InputError, match="made by a newer"):
        affseg.segment(lab / "project", lab / "raw.zarr", lab / "new.zarr", overwrite=True, device="cpu")
    assert contents(lab) == before
