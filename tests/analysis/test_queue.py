from dataclasses import replace

import numpy as np
import pytest
from fake_results import ball, confirm, fake_result, read_all, same_objects

from affseg.analysis.correcting import edits
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.correcting.journal import Filters
from affseg.analysis.reviewing.foreground_stats import measure_foreground
from affseg.analysis.reviewing.queue import ReviewQueue
from affseg.geometry import Box
from affseg.ops.fragments import Edges
from affseg.settings.choices import apply
from affseg.settings.schema import Settings, TypicalObject


def tiles(*counts):
    """Fragments of 8 voxels a side, numbered in raster order."""
    return np.kron(np.arange(1, np.prod(counts) + 1).reshape(counts), np.ones((8,) * len(counts), int))


def with_affinities(result, affinity_of):
    edges = result.graph.edges
    affinity = np.array([affinity_of(*pair) for pair in edges.pairs.tolist()], float)
    return replace(result, graph=replace(result.graph, edges=replace(edges, affinity=affinity)))


def strip(table, affinities):
    """A row of fragments, with these affinities between each and the next."""
    result = fake_result(tiles(1, len(table)), [0, *table], fill=True)
    return Corrections(with_affinities(result, lambda first, _: affinities[first - 1]))


def listed(queue):
    return [(p.key, p.objects, round(p.probability, 9)) for p in queue.proposals()]


def test_accepting_the_first_proposals_mends_a_merge_and_a_split():
    corrections = strip([1, 1, 1, 1, 2, 3, 4], [0.99, 0.5, 0.99, 0, 0.48, 0])
    queue = ReviewQueue(corrections.current)
    found = {proposal.fix: proposal for proposal in queue.proposals()}
    assert sorted(map(list, found["split"].parts)) == [[1, 2], [3, 4]]
    assert (found["merge"].objects, found["merge"].point[1] // 2) in (((2, 3), 19), ((2, 3), 20))
    assert found["split"].point[1] in (15, 16)
    for _ in range(2):
        corrections.apply(queue.edit_for(queue.best()))
        queue = queue.updated_for(corrections.current)
    assert same_objects(read_all(corrections.current), np.array([0, 1, 1, 2, 2, 3, 3, 4])[tiles(1, 7)])
    assert queue.best() is None
    assert len(queue) == 0


def test_of_two_equally_likely_merges_the_larger_comes_first():
    corrections = strip([1, 2, 3, 3, 3, 4, 4, 4], [0.45, 0, 1, 1, 0.45, 1, 1])
    assert [proposal.objects for proposal in ReviewQueue(corrections.current).proposals()] == [(3, 4), (1, 2)]


def test_a_no_outlasts_a_merge_and_a_restart_until_it_is_undone(tmp_path):
    result = strip([1, 2, 3], [0.48, 0.3]).current.segmentation
    corrections = Corrections(result, tmp_path / "corrections")
    queue = ReviewQueue(corrections.current)
    refused = queue.best()
    assert queue.best({refused.key}).objects == (2, 3)
    corrections.apply(edits.answer(refused.key))
    corrections.apply(edits.merge(corrections.current, [3, 2]))
    queue = queue.updated_for(corrections.current)
    assert listed(queue) == []
    assert listed(ReviewQueue(Corrections(result, tmp_path / "corrections").current)) == []
    corrections.undo()
    corrections.undo()
    assert queue.updated_for(corrections.current).best().key == refused.key


def test_confirmed_objects_are_left_alone_and_have_full_confidence():
    corrections = strip([1, 2, 3, 4], [0.48, 0, 0.2])
    queue = ReviewQueue(corrections.current)
    chances = [proposal.probability for proposal in queue.proposals()]
    assert np.allclose(queue.uncertainty()[1:], np.repeat(chances, 2))
    corrections.apply(confirm(corrections.current, [1]))
    assert np.allclose(queue.updated_for(corrections.current).confidence()[1:5], [1, 1, 1 - chances[1], 1 - chances[1]])


@pytest.mark.parametrize(("seed", "fill"), [(0, True), (1, False), (2, False)])
def test_following_any_edits_equals_ranking_afresh(seed, fill):
    rng, fragments = np.random.default_rng(seed), tiles(6, 6)
    table = np.append(0, np.kron(np.arange(1, 7).reshape(3, 2), np.ones((2, 3), int)))
    result = fake_result(fragments, table, strength=rng.uniform(0.6, 0.9, 37)[fragments], fill=fill)
    corrections = Corrections(with_affinities(result, lambda *_: rng.random()))
    clues = measure_foreground(corrections.current.segmentation)
    queue = ReviewQueue(corrections.current, clues)
    for _ in range(40):
        corrected, proposal, action = corrections.current, queue.best(), rng.integers(9)
        names = rng.permutation(np.flatnonzero(corrected.sizes)).tolist()
        if action < 4 and proposal:
            corrections.apply(queue.edit_for(proposal) if action < 2 else edits.answer(proposal.key))
        elif action == 4 and len(names) > 1:
            corrections.apply(edits.merge(corrected, names[:2]) if rng.integers(2) else confirm(corrected, names[:1]))
        elif action == 5:
            corrections.apply(
                edits.paint(corrected, None, np.ones((3, 3), bool), Box.at(rng.integers(45, size=2), (3, 3)), 0)
            )
        elif action == 6:
            corrections.apply(edits.set_filters(Filters(smallest=int(rng.integers(200)))))
        else:
            corrections.undo()
        queue = queue.updated_for(corrections.current)
        assert listed(queue) == listed(ReviewQueue(corrections.current, clues))


def test_a_faint_object_is_doubted_and_a_faint_spot_is_offered(monkeypatch):
    # The spot lies across the faces of four blocks.
    monkeypatch.setattr("affseg.blockwise.plan.BLOCK", {2: (32, 32)})
    sure, faint, spot = (ball((64, 64), centre, 6) for centre in ((10, 10), (50, 12), (32, 33)))
    seen = sure + 2 * faint + 3 * spot
    result = fake_result(sure + 2 * faint, seen=seen, strength=np.array([0, 0.99, 0.6, 0.45])[seen])
    corrections, clues = Corrections(result), measure_foreground(result)
    assert np.allclose(clues.foreground[1:], [0.99, 0.6], atol=0.005)
    queue = ReviewQueue(corrections.current, clues)
    deletion, addition = queue.proposals()
    assert (deletion.fix, deletion.objects, deletion.point, addition.fix) == ("delete", (2,), (50, 12), "add")
    for _ in range(2):
        corrections.apply(queue.edit_for(queue.best()))
        queue = queue.updated_for(corrections.current)
    assert same_objects(read_all(corrections.current), sure + 2 * spot)
    assert queue.best() is None


def test_sections_that_a_2d_network_left_apart_are_offered_by_their_overlap():
    fragments = np.zeros((2, 8, 40), int)
    fragments[0, :, :8], fragments[1, :, 5:13], fragments[0, :, 20:28], fragments[1, :, 27:35] = 1, 2, 3, 4
    result = fake_result(fragments, fill=True)
    links = Edges(np.array([[1, 2], [3, 4]]), np.full(2, np.nan), np.array([24.0, 8.0]))
    first, second = ReviewQueue(
        Corrections(replace(result, graph=replace(result.graph, edges=links))).current
    ).proposals()
    assert (first.objects, second.objects) == ((1, 2), (3, 4))
    assert fragments[first.point] == 2
    assert "between planes" in first.sentence


@pytest.mark.parametrize("fragments", [np.zeros((8, 8)), np.ones((8, 8))])
def test_nothing_is_proposed_for_an_empty_or_a_full_picture(fragments):
    corrections = Corrections(result := fake_result(fragments))
    corrections.apply(edits.answer("split 99999999999999999999999 x"))
    corrections.apply(edits.answer("merge 1 99999999999999999999999"))
    assert ReviewQueue(corrections.current, measure_foreground(result)).best() is None


def test_objects_as_sure_as_the_labelled_ones_are_not_doubted_however_faint_all_are():
    sure, doubtful = (ball((64, 64), centre, 6) for centre in ((10, 10), (50, 12)))
    result = fake_result(sure + 2 * doubtful, strength=0.7)
    settings = apply(Settings(typical=TypicalObject(size=113, area=113)), {"segment.certainty": 0.3})
    judged = replace(result, settings=settings, graph=replace(result.graph, peaks=np.array([0, 0.9, 0.35])))
    by_foreground, by_evidence = (ReviewQueue(Corrections(r).current, measure_foreground(r)) for r in (result, judged))
    assert {proposal.objects for proposal in by_foreground.proposals()} == {(1,), (2,)}
    assert [proposal.objects for proposal in by_evidence.proposals()] == [(2,)]
