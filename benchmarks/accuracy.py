"""Score against training time, through the command line and with default settings.

    python benchmarks/accuracy.py DATA [--only NAME ...] [--seconds 10 60 600] [--few-labels FOLDER] [--peers FOLDER]

DATA holds zarr stores, each with `train`, `val` and `test`, and in those `raw` and `labels`, or numbered groups of
the two. Training validates on `val`; the scores are those of `test`. Results are added to OUT/accuracy.jsonl, so an
interrupted benchmark goes on where it stopped, and are printed as a table and drawn in OUT/accuracy.png.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from machine import describe_machine
from matplotlib.figure import Figure
from peers import peer_results
from results_log import resumed

import affseg

#: Shorter runs are noisier, and cheap enough to repeat with several seeds.
LONGEST_REPEATED = 120
#: Where objects cover more of the image than this, they are scored by VOI, and otherwise by AP.
FILLED = 0.6


def pictures(split: Path) -> list[Path]:
    return [split] if (split / "raw").exists() else sorted(path.parent for path in split.glob("*/raw"))


def metric_of(store: Path) -> str:
    labels = affseg.open_labels(pictures(store / "train")[0] / "labels")
    return "voi" if np.mean([labels.read(sample=n) > 0 for n in range(labels.samples)]) > FILLED else "ap50"


def peak_bytes_of_training(arguments: list[str | Path]) -> int:
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "affseg", "train", *map(str, arguments)]
        process, peak = psutil.Popen(command, stdout=log, stderr=log), 0
        while process.poll() is None:
            try:
                peak = max(peak, process.memory_info().rss)
                process.wait(0.1)
            except (psutil.TimeoutExpired, psutil.NoSuchProcess):
                continue
        log.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(log.read())
    return peak


def label_arguments(store: Path, few_labels: Path | None) -> Iterator[str | Path]:
    if few_labels:
        thinned = few_labels / store.name
        yield from (
            "--raw",
            store / "train/raw",
            "--labels",
            thinned / "labels",
            "--mask",
            thinned / "mask",
            "--sparse",
        )
        return
    for split, flag in (("train", "--"), ("val", "--val-")):
        for picture in pictures(store / split):
            yield from (f"{flag}raw", picture / "raw", f"{flag}labels", picture / "labels")


def train_and_score(store: Path, seconds: float, seed: int, few_labels: Path | None, project: Path) -> dict:
    options = ["--seconds", seconds, "--seed", seed]
    peak = peak_bytes_of_training([project, *label_arguments(store, few_labels), *options])
    scores = [
        affseg.evaluate(affseg.segment(project, picture / "raw"), picture / "labels")
        for picture in pictures(store / "test")
    ]
    ap50 = sum(s.found for s in scores) / sum(s.objects + s.extra for s in scores)
    return {"ap50": ap50, "voi": float(np.mean([s.voi for s in scores])), "gigabytes": peak / 1e9}


def measure(options: argparse.Namespace, done: list[dict]) -> Iterator[dict]:
    recipe = "affseg, few labels" if options.few_labels else "affseg"
    finished = {(row["data"], row["recipe"], row["seconds"], row["seed"]) for row in done}
    for store in sorted(options.data.glob("*.zarr")):
        if options.only and store.stem not in options.only:
            continue
        common = {"data": store.stem, "metric": metric_of(store)}
        for seconds in options.seconds:
            for seed in range(options.seeds if seconds <= LONGEST_REPEATED else 1):
                if (store.stem, recipe, seconds, seed) not in finished:
                    with tempfile.TemporaryDirectory(dir=options.out) as folder:
                        scores = train_and_score(store, seconds, seed, options.few_labels, Path(folder) / "project")
                    yield common | {"recipe": recipe, "seconds": seconds, "seed": seed} | scores
        if options.peers:
            known = {name for data, name, _, _ in finished if data == store.stem}
            for row in peer_results(options.peers, store, common["metric"], options.seconds, options.out, known):
                yield common | {"seed": 0} | row


def curves(rows: list[dict]) -> dict[tuple[str, str], dict[str, dict[float, list[float]]]]:
    """The scores of all seeds: by data and metric, then by recipe, then by training time."""
    grouped: dict = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for row in sorted(rows, key=lambda row: (row["data"], row["recipe"], row["seconds"])):
        grouped[row["data"], row["metric"]][row["recipe"]][row["seconds"]].append(row[row["metric"]])
    return grouped


def print_table(rows: list[dict]) -> None:
    def cell(values: list[float]) -> str:
        spread = f" ({min(values):.3f}-{max(values):.3f})" if len(values) > 1 else ""
        return f"{np.median(values):.3f}{spread}" if values else ""

    times = sorted({row["seconds"] for row in rows})
    print(f"{describe_machine()}. Medians over seeds, with their range.\n")
    print("| Data | Score | Recipe |", " | ".join(f"{t:g} s" for t in times), "| Memory |")
    print("|---" * (len(times) + 4) + "|")
    for (data, metric), recipes in curves(rows).items():
        for recipe, scores in recipes.items():
            peak = max(row.get("gigabytes", 0) for row in rows if (row["data"], row["recipe"]) == (data, recipe))
            cells = [data, metric, recipe, *(cell(scores.get(t, [])) for t in times), f"{peak:.1f} GB" * (peak > 0)]
            print("|", " | ".join(cells), "|")


def draw(rows: list[dict], path: Path) -> None:
    panels = curves(rows)
    figure = Figure((3.2 * len(panels), 3.2), layout="constrained")
    colours = {recipe: f"C{n}" for n, recipe in enumerate(sorted({row["recipe"] for row in rows}))}
    for axes, ((data, metric), recipes) in zip(np.ravel(figure.subplots(1, len(panels))), panels.items(), strict=True):
        for recipe, scores in recipes.items():
            axes.plot(list(scores), [np.median(v) for v in scores.values()], "o-", color=colours[recipe], label=recipe)
        better = "lower" if metric == "voi" else "higher"
        axes.set(title=data, xscale="log", xlabel="seconds of training", ylabel=f"{metric}, {better} is better")
        axes.legend(fontsize="small")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the stores to use, without .zarr")
    parser.add_argument("--seconds", nargs="*", type=float, default=[10, 60, 600])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--few-labels", type=Path, help="train on FOLDER/NAME.zarr/labels and /mask, without val")
    parser.add_argument("--peers", type=Path, help="also run the peers' scripts in this folder; see peers.py")
    parser.add_argument("--out", type=Path, default=Path("benchmark-output"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    rows = resumed(options.out / "accuracy.jsonl", lambda done: measure(options, done))
    if not rows:
        parser.error(f"there is no such zarr store in {options.data}")
    print_table(rows)
    draw(rows, options.out / "accuracy.png")


if __name__ == "__main__":
    main()
