"""How often the interval of "Check the count" holds the true ratio, and how many gestures a check takes.

    python benchmarks/count_check.py [DATA] [--split test] [--general NAME ...] [--trained NAME ...] [--checks 300]

Without DATA, only simulated errors are checked. DATA holds zarr stores as for accuracy.py. Their objects are
predicted by the general model, or by a network trained on `train`, and kept in OUT/count-check. A simulated user then
puts the truth in the place of all that is wrong in each box. Boxes are drawn with replacement, as if the experiment
had many such pictures; without, a few boxes would be most of a split, and the interval could hardly miss.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import affseg
from affseg.analysis.count_check.boxes import box_shape, random_boxes, typical_extent
from affseg.analysis.count_check.estimate import CountEstimate, estimate_count
from affseg.analysis.count_check.tally import Tally, tally_box
from affseg.ops.metrics import Overlaps

#: Each box's tally, with the gestures that fix it.
Population = list[tuple[Tally, int]]

SIMULATED_BOXES, MAX_BOXES, LONG_CHECK = 5000, 100, 20


class SimulatedCheck(NamedTuple):
    #: At the first interval, when the panel says that it is enough, and after `LONG_CHECK` boxes.
    estimates: tuple[CountEstimate, ...]
    is_poor: bool
    boxes: int
    gestures_to_first_statement: int
    gestures: int


def simulated_populations(rng: np.random.Generator) -> Iterator[tuple[str, Population]]:
    def among(share: float) -> np.ndarray:
        return rng.random(SIMULATED_BOXES) < share

    def boxes(density: np.ndarray | float = 12, *, missed=0.0, extra=0.0, debris=0.0) -> Population:
        """`missed` and `extra` are shares of the true objects; `debris` is the extra objects in a box."""
        true = rng.poisson(density, SIMULATED_BOXES)
        misses, extras = rng.binomial(true, np.minimum(missed, 1)), rng.poisson(true * extra + debris)
        counts = np.column_stack([true - misses, extras, misses]).tolist()
        return [(Tally(right=right, extra=more, missed=less), more + less) for right, more, less in counts]

    crowding = rng.gamma(2, 6, SIMULATED_BOXES)
    yield "no errors", boxes()
    yield "2% extra", boxes(extra=0.02)
    yield "8% extra", boxes(extra=0.08)
    yield "5% extra, 5% missed", boxes(extra=0.05, missed=0.05)
    yield "15% missed", boxes(missed=0.15)
    yield "40% extra, 20% missed", boxes(extra=0.4, missed=0.2)
    yield "60% missed", boxes(missed=0.6)
    yield "50% extra in one box of 10", boxes(extra=0.01 + 0.5 * among(0.1))
    yield "all missed in one box of 20", boxes(missed=0.02 + among(0.05))
    yield "all missed in one box of 6", boxes(missed=0.02 + among(1 / 6))
    yield "15 specks in one box of 30", boxes(debris=15 * among(1 / 30))
    yield "40% missed in one picture of 6", boxes(missed=0.02 + 0.4 * among(1 / 6))
    yield "each picture its own rate", boxes(extra=rng.lognormal(-3, 1, SIMULATED_BOXES))
    yield "merges where crowded", boxes(crowding, missed=crowding**2 / 5000)
    yield "70% of boxes empty", boxes(12 * among(0.3), missed=0.04, debris=0.2)
    yield "3 objects a box", boxes(3, extra=0.08, missed=0.02)


def predictions(store: Path, model: str, options: argparse.Namespace) -> np.ndarray:
    """(samples, *space), made unless they are there."""
    path = options.out / "count-check" / f"{store.stem}-{model}-{options.split}.npz"
    if not path.exists():
        project = path.with_name(f"{store.stem}-{options.steps}-steps")
        if model == "trained" and not project.exists():
            affseg.train(project, store / "train/raw", store / "train/labels", steps=options.steps, seed=0)
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "objects.zarr")
            affseg.segment(project if model == "trained" else model, store / options.split / "raw", out)
            objects = read_samples(out)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path, objects=objects)
    return np.load(path)["objects"]


def read_samples(path: Path) -> np.ndarray:
    labels = affseg.open_labels(path)
    return np.stack([labels.read(sample=n) for n in range(labels.samples)]).astype(np.int32)


def real_population(predicted: np.ndarray, true: np.ndarray, rng: np.random.Generator) -> Population:
    windows, shape = list(predicted[:4]), true.shape[1:]
    size = box_shape(windows, typical_extent(windows) or shape, shape)
    wrong = [wrong_objects(*pair) for pair in zip(predicted, true, strict=True)]
    return [
        (tally_box(predicted[n], true[n], box), sum(np.count_nonzero(np.unique(w[box.slices])) for w in wrong[n]))
        for _, n, box in random_boxes([(len(true), shape)], size, rng)
    ]


def wrong_objects(predicted: np.ndarray, true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What takes a gesture: the true objects without a match, and the predicted ones that are mostly background."""
    overlaps = Overlaps.count(true, predicted)
    true_sizes = np.bincount(true.ravel())[overlaps.truth]
    predicted_sizes = np.bincount(predicted.ravel())[overlaps.segment]
    is_match = (3 * overlaps.voxels > true_sizes + predicted_sizes) & (overlaps.truth > 0) & (overlaps.segment > 0)
    is_false = (overlaps.truth == 0) & (2 * overlaps.voxels > predicted_sizes)
    return true * ~np.isin(true, overlaps.truth[is_match]), predicted * np.isin(predicted, overlaps.segment[is_false])


def run_check(population: Population, rng: np.random.Generator) -> SimulatedCheck:
    tallies, fixes = zip(*(population[n] for n in rng.integers(len(population), size=MAX_BOXES)), strict=True)
    after = functools.cache(lambda boxes: estimate_count(tallies[:boxes]))

    def boxes_until(condition: Callable[[CountEstimate], object]) -> int:
        return next((boxes for boxes in range(1, MAX_BOXES) if condition(after(boxes))), MAX_BOXES)

    first, last = boxes_until(lambda each: each.interval), boxes_until(lambda each: each.is_enough)
    # A user who is told that the model is poor may go on until there is an interval.
    estimates = after(first), after(max(first, last)), after(LONG_CHECK)
    gestures = (boxes + sum(fixes[:boxes]) for boxes in (min(first, last), last))
    return SimulatedCheck(estimates, after(last).is_poor, last, *gestures)


def table_row(name: str, population: Population, checks: int, rng: np.random.Generator) -> str:
    truth = estimate_count([tally for tally, _ in population])
    estimates, is_poor, *costs = zip(*(run_check(population, rng) for _ in range(checks)), strict=True)

    def held(stated: Sequence[CountEstimate]) -> str:
        holds = [each.interval[0] <= truth.ratio <= each.interval[1] for each in stated if each.interval]
        return f"{np.mean(holds):.0%}" if holds else "-"

    shares = f"{truth.right_share:.0%}", *map(held, zip(*estimates, strict=True)), f"{np.mean(is_poor):.0%}"
    medians = (f"{np.median(cost):.0f}" for cost in costs)
    return " | ".join(["", name, f"{truth.ratio:.2f}", *shares, *medians, ""]).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--split", default="test")
    parser.add_argument("--general", nargs="*", default=[], help="stores to check the general model on")
    parser.add_argument("--trained", nargs="*", default=[], help="stores to train a network for")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checks", type=int, default=300, help="for each row")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("benchmark-output"))
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    held = f"Held: first interval | at the end | after {LONG_CHECK} boxes"
    print(f"| Errors | Ratio | Right | {held} | Called poor | Boxes | Gestures: first statement | to the end |")
    print("|---" * 10 + "|")
    for name, population in () if options.data else simulated_populations(rng):
        print(table_row(f"simulated: {name}", population, options.checks, rng), flush=True)
    for model in ("general", "trained"):
        for name in getattr(options, model):
            store = options.data / f"{name}.zarr"
            true = read_samples(store / options.split / "labels")
            population = real_population(predictions(store, model, options), true, rng)
            print(table_row(f"`{name}`, {model}", population, options.checks, rng), flush=True)


if __name__ == "__main__":
    main()
