import shutil
from unittest import mock

import numpy as np
import pytest
from headless import HeadlessUser

import affseg
from affseg.analysis.classes import updater
from affseg.analysis.correcting import edits
from affseg.analysis.reviewing.proposals import middle_of
from affseg.errors import InputError
from affseg.pipelines.inputs import RunOptions
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image

from helpers import cells


def stained(seed):
    """A sheet of cells, of which every third is brighter; and where those are."""
    specimen = cells(seed, (160, 160))
    is_bright = specimen.labels % 3 == 0
    return specimen.raw + np.float32(35) * is_bright, is_bright


class User(HeadlessUser):
    def __init__(self, project):
        super().__init__(project)
        self.classified(lambda: self.session.model.is_ready)

    def classified(self, condition=lambda: True):
        self.settle(condition)
        return self.classes.classified

    def segment(self, seed, **options):
        raw, is_bright = stained(seed)
        before = self.objects.result
        picture = self.show(as_image(raw, ImageSpec()))
        self.session.results.segment(picture.image, options=RunOptions(**options))
        self.classified(lambda: self.objects.result not in (None, before))
        self.is_bright = is_bright[self.objects.result.segmentation.box.slices]

    def truth(self):
        """The class of each object that is not a scrap."""
        now = self.objects.result
        share = (
            np.bincount(now.objects.read().ravel(), self.is_bright.ravel())
            / np.maximum(now.sizes, 1)[: now.lut.max() + 1]
        )
        return {label: "bright" if share[label] > 0.5 else "dark" for label in np.flatnonzero(now.sizes > 150).tolist()}

    def click(self, label, name):
        now = self.objects.result
        self.classes.click(0, middle_of(now.objects.read() == label, now.box), name)

    def teach(self):
        for name in ("dark", "bright"):
            self.classes.add_class(name)
            for label in [label for label, true in self.truth().items() if true == name][:4]:
                self.click(label, name)
        return self.classified()

    def share_right(self):
        found = self.classified()
        return np.mean([found.names[found.numbers[label]] == name for label, name in self.truth().items()])


@pytest.fixture
def project(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "project")


@pytest.fixture
def described(monkeypatch):
    """The ids of the objects that each pass of the network has looked at."""
    passes, describe = [], updater.describe_objects

    def noting(*arguments):
        passes.append((features := describe(*arguments)).ids.tolist())
        return features

    monkeypatch.setattr(updater, "describe_objects", noting)
    return passes


def test_clicks_classify_the_rest_from_features_that_are_made_once(project, described):
    with User(project) as user:
        user.segment(1, box=(slice(16, 160), slice(8, 150)))
        before = user.teach()
        assert user.share_right() > 0.9
        first, second = list(user.truth())[-2:]
        user.edit_result(lambda now: edits.merge(now, [first, second]))
        merged = user.classified(lambda: user.classes.classified is not before)
        assert described == [before.ids.tolist(), [first]]
        assert sorted(merged.ids) == sorted(set(before.ids) - {second})
    with User(project) as user:
        user.segment(1, box=(slice(16, 160), slice(8, 150)))
        np.testing.assert_allclose(user.classified().confidence, merged.confidence, atol=1e-4)
        assert described[2:] == [[first]]
        assert user.log.errors == []


def test_the_classifier_carries_over_to_other_images_with_and_without_a_window(project):
    with User(project) as user:
        user.segment(1)
        user.teach()
        user.segment(2)
        assert user.classes.clicks_here == []
        assert user.share_right() > 0.9
        found = user.classified()
    # The classifier has its own copy of the network.
    (project / "best.safetensors").unlink()
    table = affseg.measure(found.corrected.objects.read(), raw=stained(2)[0], classes=project)
    assert table["class"].tolist() == found.columns()["class"].tolist()
    np.testing.assert_allclose(table["class_confidence"], found.columns()["class_confidence"], atol=1e-4)
    (project / "review/classes/classifier.safetensors").write_bytes(b"damaged")
    with pytest.raises(InputError, match="damaged"):
        affseg.measure(found.corrected.objects.read(), raw=stained(2)[0], classes=project)


def test_another_network_takes_over_the_clicks_and_a_missing_one_is_reported(project, tmp_path, described):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path / "resnet")
    with User(project) as user:
        user.segment(1)
        own = user.teach()
        user.classes.use_network(str(tmp_path / "resnet"))
        assert (user.classified() is not own, len(described), user.log.errors) == (True, 2, [])
        assert user.share_right() > 0.8
        user.classes.use_network(str(tmp_path))
        user.classified()
        assert "cannot be used" in user.log.errors[0]
        with mock.patch("affseg.analysis.classes.classifier.Backbone", side_effect=AssertionError):
            user.classes.use_network("someone/some-network")
            user.classified()
        assert "is not there" in user.log.errors[1]
    assert set(affseg.measure(own.corrected.objects.read(), raw=stained(1)[0], classes=project)["class"]) == {
        "dark",
        "bright",
    }


def test_mistakes_are_taken_back_or_refused_and_lose_nothing(project):
    with pytest.raises(InputError, match="not a project with classes"):
        affseg.measure(cells().labels, raw=cells().raw, classes=project)
    with User(project) as user:
        user.segment(1)
        user.teach()
        label, taught = list(user.truth())[-1], user.classes.examples
        for name in ("dark", "bright"):
            user.click(label, name)
            found = user.classified()
            assert (found.names[found.numbers[label]], found.confidence[label]) == (name, 1)
        user.click(label, "bright")
        for name in (" dark ", "", "x" * 99):
            with pytest.raises(InputError, match="name"):
                user.classes.add_class(name)
        assert user.classes.examples == taught
        user.classes.remove_class("dark")
        assert user.classified().count("bright") == 4
    (clicks := project / "review/classes/clicks.json").write_text('{"format_version": 99}')
    with User(project) as user, pytest.raises(InputError, match="newer"):
        user.classes.add_class("dead")
    assert "99" in clicks.read_text()


def test_corrections_that_cannot_be_opened_are_explained_and_do_not_block_a_new_result(project):
    with User(project) as user:
        user.segment(1)
        user.edit_result(lambda now: edits.delete(now, [1]))
        user.classified()
        (header := user.session.results.folder / "corrections/corrections.json").write_bytes(b"{")
    with User(project) as user:
        user.session.results.segment(as_image(stained(1)[0], ImageSpec()))
        user.classified(lambda: user.objects.fault)
        assert str(header) in user.objects.fault
        user.segment(1, box=(slice(0, 80), slice(0, 80)))
        assert (user.objects.fault, header.read_bytes()) == (None, b"{")
