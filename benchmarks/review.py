"""The review queue, with a scripted user who answers from the truth.

    python benchmarks/review.py queue DATA/isbi2012.zarr DATA/snemi3d.zarr [--models FOLDER] [--split test]
    python benchmarks/review.py scale [--objects 200000]

`queue` trains for 60 s, or takes the project FOLDER/NAME. The user accepts a proposal if that improves the score.
`scale` times the ranking of a made-up graph.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
from machine import describe_machine

import affseg
from affseg.analysis.correcting import edits
from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.reviewing.foreground_stats import measure_foreground
from affseg.analysis.reviewing.queue import ReviewQueue
from affseg.inference.result import Segmentation
from affseg.network.model import Model, load_model
from affseg.ops.fragments import Edges, FragmentBoxes, FragmentGraph
from affseg.ops.metrics import Overlaps, Scores, score
from affseg.pipelines.devices import choose_device
from affseg.pipelines.inputs import RunOptions
from affseg.pipelines.segment_interactive import segment_into
from affseg.progress import NO_MONITOR
from affseg.settings.schema import Settings
from affseg.store.image import Image, ImageSpec, Labels, StoredArray

FIRST, ANSWERS, RANDOM_PAIRS = 20, 50, 400


class Judge:
    """Scores corrected objects against the truth. Fragments are read again only once some have been painted."""

    def __init__(self, truth: Labels) -> None:
        self._truth, self._overlaps = truth, {}

    def __call__(self, now: Corrected) -> Scores:
        if (patches := tuple(now.patches)) not in self._overlaps:
            self._overlaps[patches] = [
                Overlaps.count(self._truth.read(sample=n), now.fragments.read(sample=n))
                for n in range(self._truth.samples)
            ]
        return score([overlaps.merged(now.lut) for overlaps in self._overlaps[patches]])

    def error(self, now: Corrected) -> float:
        return self(now).voi if now.segmentation.settings.data.objects_fill else 1 - self(now).ap50


def segmented(model: Model, raw: Path, scratch: Path) -> Corrections:
    return Corrections(
        segment_into(model, affseg.open_image(raw), scratch / "results", NO_MONITOR, RunOptions(keep_outputs=True))
    )


def is_kept(corrections: Corrections, edit: edits.Edit, judge: Judge) -> bool:
    """Make an edit, and undo it unless it improves the score."""
    before = judge.error(corrections.current)
    corrections.apply(edit)
    if not (is_better := judge.error(corrections.current) < before - 1e-9):
        corrections.undo()
    return is_better


def share_of_random_merges(corrections: Corrections, judge: Judge) -> float:
    now, right = corrections.current, []
    pairs = Edges.join([now.segmentation.graph.edges.relabelled(now.lut)]).pairs
    for pair in np.random.default_rng(0).permutation(pairs[pairs[:, 0] > 0])[:RANDOM_PAIRS].tolist():
        right.append(is_kept(corrections, edits.merge(now, pair), judge))
        corrections.undo()
    return float(np.mean(right))


def review(store: Path, split: str, models: Path | None, scratch: Path) -> str:
    if models:
        model = load_model(models / store.stem, choose_device(None))
    else:
        validation = {"val_raw": store / "val/raw", "val_labels": store / "val/labels"}
        model = affseg.train(
            scratch / store.stem, store / "train/raw", store / "train/labels", **validation, seconds=60
        )
    corrections = segmented(model, store / split / "raw", scratch)
    judge, start = Judge(affseg.open_labels(store / split / "labels")), corrections.current
    chance = share_of_random_merges(corrections, judge)
    queue, answers = ReviewQueue(start, measure_foreground(start.segmentation)), []
    while len(answers) < ANSWERS and (proposal := queue.best()):
        answers.append((proposal.fix, is_kept(corrections, queue.edit_for(proposal), judge)))
        if not answers[-1][1]:
            corrections.apply(edits.answer(proposal.key))
        queue = queue.updated_for(corrections.current)
    metric = "voi" if model.settings.data.objects_fill else "ap50"
    before, after = (getattr(judge(now), metric) for now in (start, corrections.current))
    kinds = ", ".join(
        f"{fix} {answers.count((fix, True))}/{sum(kind == fix for kind, _ in answers)}" for fix in dict(answers)
    )
    first = sum(is_right for _, is_right in answers[:FIRST])
    change = f"{metric} {before:.3f} to {after:.3f} ({after / before - 1:+.0%})"
    return f"| {store.stem} {split} | {first} | {chance:.0%} | {kinds} | {change} |"


def scale(objects: int) -> None:
    """Fragments of 8 x 8 x 8 voxels on a lattice, and objects of 2 x 2 x 2 of those, with noisy affinities."""
    side, rng = 2 * round(objects ** (1 / 3)), np.random.default_rng(0)
    cells = np.indices((side,) * 3).reshape(3, -1).T
    ids = np.arange(1, len(cells) + 1).reshape((side,) * 3)
    table = np.append(0, np.ravel_multi_index((cells // 2).T, (side // 2,) * 3) + 1).astype(np.uint32)
    pairs = np.vstack([np.column_stack([np.delete(ids, end, a).ravel() for end in (-1, 0)]) for a in range(3)])
    affinity = np.where(np.equal(*table[pairs].T), rng.beta(6, 1, len(pairs)), rng.beta(1, 15, len(pairs)))
    starts = np.vstack([[0, 0, 0], 8 * cells])
    places = FragmentBoxes(np.zeros(len(table), np.int32), starts, starts + 8)
    graph = FragmentGraph(np.full(len(table), 512), Edges(pairs, affinity, np.full(len(pairs), 64.0)), places)
    voxels = StoredArray(np.broadcast_to(np.uint64(0), (8 * side,) * 3), "made up", "zyx")
    image = Image(voxels, ImageSpec())
    corrections = Corrections(Segmentation(image, image.box, None, voxels, graph, Settings(), table))
    began = time.perf_counter()
    queue, seconds = ReviewQueue(corrections.current), []
    print(f"{table.max():,} objects, {len(pairs):,} edges: ranked in {time.perf_counter() - began:.1f} s")
    for _ in range(10):
        began = time.perf_counter()
        corrections.apply(queue.edit_for(next(queue.proposals())))
        queue = queue.updated_for(corrections.current)
        seconds.append(time.perf_counter() - began)
    print(f"Finding a proposal, accepting it and ranking again: {np.median(seconds):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("queue", "scale"))
    parser.add_argument("stores", nargs="*", type=Path)
    parser.add_argument("--models", type=Path, help="a folder with a trained project for each store, of its name")
    parser.add_argument("--split", nargs="+", default=["test"], help="where to score")
    parser.add_argument("--objects", type=int, default=200_000)
    options = parser.parse_args()
    print(describe_machine(), end="\n\n")
    if options.what == "scale":
        scale(options.objects)
    else:
        print(f"| Data | Right of the first {FIRST} | Random pairs | Right of {ANSWERS} | Score |\n{'|---' * 5}|")
        for store, split in itertools.product(options.stores, options.split):
            with tempfile.TemporaryDirectory() as scratch:
                print(review(store, split, options.models, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
