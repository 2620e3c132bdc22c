"""What a network should start from when labels are few: nothing, each kind of pretraining, or another data set.

    python benchmarks/starts.py DATA FEW_LABELS [--only NAME ...] [--starts ...] [--objects 10 40] [--seeds 3]

DATA holds zarr stores as for accuracy.py, and FEW_LABELS/OBJECTS-SEED/NAME.zarr their thinned `labels` and `mask`.
Pretraining sees only `train/raw`, once for each data set; the models that are fine-tuned are trained once. Both are
kept in OUT/starts, and results are added to OUT/starts.jsonl, so an interrupted benchmark goes on where it stopped.
"""

import argparse
import itertools
import json
import logging
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from accuracy import metric_of, pictures
from machine import describe_machine

import affseg
from affseg.cli.main import main as command
from affseg.store.atomic import replacing

OBJECTIVES = ("contrastive", "denoising", "simulated")
#: The stores that models are fine-tuned from, with the settings of their own training.
SOURCES = {"snemi3d": {"data.by_plane": True}, "dsb2018_mixed": {}}
TITLES = {
    "scratch": "from scratch",
    **{objective: f"pretrained: {objective}" for objective in OBJECTIVES},
    "snemi3d": "fine-tuned from snemi3d planes",
    "dsb2018_mixed": "fine-tuned from dsb2018_mixed",
}


def prepared(start: str, store: Path, options: argparse.Namespace) -> Path:
    """The project to start from, which is made if it is not there yet."""
    if start == "scratch":
        return Path("none")
    name = f"{store.stem}-{start}" if start in OBJECTIVES else start
    folder = options.out / "starts" / f"{name}-{options.start_seconds:g}s"
    if not folder.exists():
        with replacing(folder) as project:
            if start in OBJECTIVES:
                data = ["--raw", str(store / "train/raw"), f"--set=pretrain.objective={start}"]
                if status := command(["pretrain", str(project), *data, f"--seconds={options.start_seconds}"]):
                    sys.exit(status)
            else:
                source = pictures(options.data / f"{start}.zarr" / "train")
                raws, labels = ([picture / part for picture in source] for part in ("raw", "labels"))
                affseg.train(
                    project, raws, labels, seconds=options.start_seconds, start="none", settings=SOURCES[start]
                )
    return folder


def train_and_score(store: Path, start: Path, objects: int, seed: int, options: argparse.Namespace) -> dict:
    thinned = options.few_labels / f"{objects}-{seed}" / store.name
    data = {"raw": store / "train/raw", "labels": thinned / "labels", "mask": thinned / "mask", "sparse": True}
    with tempfile.TemporaryDirectory(dir=options.out) as folder:
        model = affseg.train(folder, **data, start=start, seconds=options.seconds, seed=seed)
    scores = [
        affseg.evaluate(affseg.segment(model, picture / "raw"), picture / "labels")
        for picture in pictures(store / options.split)
    ]
    ap50 = sum(s.found for s in scores) / sum(s.objects + s.extra for s in scores)
    return {"ap50": ap50, "voi": float(np.mean([s.voi for s in scores])), "steps": model.info.step}


def print_table(rows: list[dict], counts: list[int]) -> None:
    def cell(values: list[float]) -> str:
        return f"{np.mean(values):.3f} ({min(values):.3f}-{max(values):.3f}, n={len(values)})" if values else ""

    table: dict = defaultdict(lambda: defaultdict(list))
    for row in sorted(rows, key=lambda row: (row["data"], list(TITLES).index(row["start"]))):
        table[row["data"], row["metric"], row["start"]][row["objects"]].append(row[row["metric"]])
    print(f"{describe_machine()}. Means over seeds, with their range.\n")
    print("| Data | Score | Start |", " | ".join(f"{count} objects" for count in counts), "|")
    print("|---" * (len(counts) + 3) + "|")
    for (data, metric, start), scores in table.items():
        title = TITLES[start] + " (same collection)" * start.startswith(data)
        print("|", " | ".join([data, metric, title, *(cell(scores[count]) for count in counts)]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("few_labels", type=Path)
    parser.add_argument("--only", nargs="+", default=["dsb2018", "isbi2012"], metavar="NAME")
    parser.add_argument("--starts", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--objects", nargs="+", type=int, default=[10, 40])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=30, help="of training on the few labels")
    parser.add_argument("--start-seconds", type=float, default=60, help="of pretraining, and of training a source")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--minutes", type=float, default=np.inf, help="begin no further run after this long")
    parser.add_argument("--out", type=Path, default=Path("benchmark-output"))
    options = parser.parse_args()
    logging.getLogger("affseg").setLevel(logging.ERROR)
    options.out.mkdir(parents=True, exist_ok=True)
    log, deadline = options.out / "starts.jsonl", time.monotonic() + 60 * options.minutes
    common = {name: getattr(options, name) for name in ("seconds", "start_seconds", "split")}
    logged = map(json.loads, log.read_text().splitlines()) if log.exists() else ()
    rows = [row for row in logged if common.items() <= row.items()]
    # Seeds come last, so that every cell of the table has a figure before any has two.
    for seed, objects, name, start in itertools.product(
        range(options.seeds), options.objects, options.only, options.starts
    ):
        store, key = options.data / f"{name}.zarr", {"data": name, "start": start, "objects": objects, "seed": seed}
        if time.monotonic() < deadline and not any(key.items() <= row.items() for row in rows):
            scores = train_and_score(store, prepared(start, store, options), objects, seed, options)
            rows.append(common | key | {"metric": metric_of(store)} | scores)
            print(rows[-1], file=sys.stderr, flush=True)
            with log.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    print_table(rows, options.objects)


if __name__ == "__main__":
    main()
