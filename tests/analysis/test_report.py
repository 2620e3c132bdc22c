import base64
import io
import math
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from fake_results import fake_result
from PIL import Image

from affseg.analysis.correcting import edits
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.measuring.object_matches import compare_objects
from affseg.analysis.measuring.tables import tabulate
from affseg.analysis.report.contents import ReportContents, TrainingHistory
from affseg.analysis.report.methods import PAPERS, papers_in, write_methods
from affseg.analysis.report.page import write_report
from affseg.annotation.pair import Pair
from affseg.network.model import ModelInfo
from affseg.progress import NO_MONITOR
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store.curves import CurvePoint
from affseg.store.image import StoredArray
from affseg.store.opening import as_image, as_labels

from helpers import nuclei

NAME = '<b>R&D</b> "1"'
SQUARES = np.kron(np.arange(1, 7).reshape(2, 3), np.ones((5, 5), int))


class Page(HTMLParser):
    def __init__(self, facts, folder):
        super().__init__()
        self.tags, self.text = [], ""
        write_report(facts, folder / "report.html")
        self.feed((folder / "report.html").read_text(encoding="utf-8"))
        self.sources = [attributes["src"] for _, attributes in self.tags if "src" in attributes]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "|"


def facts_of(choices=None, corrections=None, **more):
    settings = apply(Settings(), choices or {})
    corrections = corrections or Corrections(replace(fake_result(SQUARES), settings=settings))
    model = ModelInfo(settings=settings, channels=1, voxel_size=(1, 1), step=1234)
    return ReportContents("project", tabulate(corrections.current, {}, NO_MONITOR), model, **more)


def test_names_are_shown_as_text_and_nothing_is_loaded_from_elsewhere(tmp_path):
    specimen = nuclei()
    labels, raw = as_labels(StoredArray(specimen.labels, NAME, "zyx")), as_image(StoredArray(specimen.raw, NAME, "zyx"))
    table = tabulate(labels, {NAME: raw}, NO_MONITOR)
    page = Page(ReportContents(NAME, table, matches=compare_objects(labels, labels, NO_MONITOR)), tmp_path)
    assert not {"b", "script", "link"} & {tag for tag, _ in page.tags}
    assert f"mean intensity, {NAME}" in page.text
    assert f"The truth is {NAME}" in page.text
    assert f"{len(table.rows)} correct" in page.text
    assert {source.partition(",")[0] for source in page.sources} == {"data:image/png;base64"}
    assert "U-Net" not in page.text


def test_the_example_outlines_lie_on_the_objects(tmp_path):
    ids = np.zeros((9, 9), np.uint8)
    ids[2:6, 3:8] = 4
    page = Page(ReportContents("t", tabulate(as_labels(ids), {"raw": as_image(ids * 50)}, NO_MONITOR)), tmp_path)
    plain, outlined = (np.asarray(Image.open(io.BytesIO(base64.b64decode(s.split(",")[1])))) for s in page.sources)
    rim = ids > 0
    rim[3:5, 4:7] = False
    np.testing.assert_array_equal((plain != outlined).any(-1), rim)


def test_the_methods_tell_of_the_settings_that_were_used_and_cite_only_what_they_need():
    usual = write_methods(facts_of())
    choices = {"training.optimiser": "adamw", "targets.descriptor_weight": 0, "segment.seeds": "mutex"}
    other = write_methods(
        facts_of(choices | {"segment.threshold": 0.37, "augment.warped_share": 0, "data.objects_fill": True})
    )
    for words in ("Muon", "Sheridan", "elastic", "probability above 0.5", "affinity of 0.5", "were removed"):
        assert (words in usual, words in other) == (True, False), words
    for words in ("AdamW", "Wolf", "affinity of 0.37", "joined to a neighbour"):
        assert (words in usual, words in other) == (False, True), words
    assert "1,234 steps" in usual
    for text in (usual, other):
        assert set(papers_in(text)) == {PAPERS[words] for words in re.findall(r"\(([^()]+ \d{4})\)", text)}


def test_the_methods_count_the_corrections_that_still_stand():
    corrections = Corrections(fake_result(SQUARES))
    assert "review" not in write_methods(facts_of(corrections=corrections))
    corrections.apply(edits.merge(corrections.current, [1, 2]))
    corrections.apply(edits.delete(corrections.current, [4, 5]))
    corrections.apply(edits.delete(corrections.current, [6]))
    corrections.undo()
    text = write_methods(facts_of(corrections=corrections))
    assert "1 object was corrected or added and 2 objects were deleted" in text
    assert "3 objects were measured" in text


@pytest.mark.parametrize("scored", [True, False])
def test_the_scores_are_those_of_the_step_that_made_the_objects(tmp_path, scored):
    scores = {1000: (0.61, 0.9), 2000: (0.88, 0.2)} if scored else {}
    curves = [CurvePoint(step, 0, 1 / step, 0, *scores.get(step, [math.nan] * 2)) for step in range(500, 2001, 500)]
    pair = Pair(as_image(SQUARES), as_labels(SQUARES), None, sparse=True)
    page = Page(facts_of(training=TrainingHistory([pair], [], curves)), tmp_path)
    assert ("average precision was 0.61" in page.text, "0.88 and" in page.text) == (scored, False)
    assert sum(tag == "polyline" for tag, _ in page.tags) == 1 + 2 * scored
    assert "on 1 partly labelled image " in page.text
    assert "training.learning_rate|0.01" in page.text


def test_labels_without_objects_still_get_a_report(tmp_path):
    table = tabulate(as_labels(np.zeros((5, 5), np.uint8)), {}, NO_MONITOR)
    assert "0 objects were measured in pixels" in Page(ReportContents("t", table), tmp_path).text


def test_only_the_projects_own_network_is_said_to_start_from_random_weights():
    own = facts_of(training=TrainingHistory([Pair(as_image(SQUARES), as_labels(SQUARES), None)], [], []))
    tuned = replace(own, model=own.model.model_copy(update={"started_from": "0f"}), fine_tuned_from="lent.zip")
    texts = [write_methods(facts) for facts in (own, tuned, facts_of(loaded_as="lent.zip"), facts_of())]
    assert ["random weights" in text for text in texts] == [True, False, False, False]
    assert ["loaded from the file lent.zip" in text for text in texts] == [False, True, True, False]
    assert ["[state who trained it" in text for text in texts] == [False, True, True, True]
