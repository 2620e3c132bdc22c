"""Classes per object from five clicks a class, on a simulated culture with three kinds of nucleus.

    python benchmarks/object_classes.py [--networks facebook/dinov2-small microsoft/resnet-50] [--seed 10]

A model is trained on one culture, and segments another. A scripted user clicks five of those objects for each kind, at
random; the score is the share of all the other objects that then get the right class. It clicks through the
controller that the window uses, and each refresh is timed, saving included.
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
from culture import KINDS, Culture, culture
from machine import describe_machine

import affseg
from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.reviewing.proposals import middle_of
from affseg.ops.metrics import Overlaps
from affseg.progress import Event
from affseg.session.jobs import Ended, Job
from affseg.session.object_classes import ObjectClassController
from affseg.session.session import Session
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image

CLICKS, TRAINING_STEPS = 5, 300


def true_kinds(now: Corrected, specimen: Culture) -> np.ndarray:
    """By object id, the kind of the nucleus that it overlaps most; -1 if that is the background."""
    overlaps, kinds = Overlaps.count(specimen.labels, now.objects.read()), np.full(now.unused_id, -1)
    order = np.argsort(overlaps.voxels)
    kinds[overlaps.segment[order]] = specimen.kinds[overlaps.truth[order]]
    return np.append(-1, kinds[1:])


def exit_on_failure(job: Job, event: Event) -> None:
    if isinstance(event, Ended) and event.error:
        raise SystemExit(event.error)


def seconds_until(session: Session, is_done: Callable[[], object]) -> float:
    began = time.perf_counter()
    while not is_done():
        session.poll()
        time.sleep(0.002)
    return time.perf_counter() - began


def trial(
    session: Session, classes: ObjectClassController, now: Corrected, kinds: np.ndarray, seed: int
) -> tuple[float, float]:
    """The share that is right after five clicks a class, and the slowest refresh after a click."""
    for name in classes.examples.names:
        classes.remove_class(name)
    for name in KINDS:
        classes.add_class(name)
    rng, is_scored, seconds = np.random.default_rng(seed), kinds >= 0, []
    for number, name in enumerate(KINDS):
        for label in rng.choice(np.flatnonzero(kinds == number), CLICKS, replace=False).tolist():
            seconds_until(session, lambda: not classes.is_busy)
            box, began = now.locate(label)[1], time.perf_counter()
            classes.click(0, middle_of(now.objects.read(box) == label, box), name)
            seconds_until(session, lambda: not classes.is_busy)
            seconds.append(time.perf_counter() - began)
            is_scored[label] = False
    return float(np.mean((classes.classified.numbers == kinds)[is_scored])), max(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--networks", nargs="*", default=[], help="pretrained networks to try beside our own encoder")
    parser.add_argument("--seed", type=int, default=10, help="of the simulation; the method was developed on 0")
    parser.add_argument("--trials", type=int, default=10, help="how often the clicks are drawn anew")
    options = parser.parse_args()
    taught, specimen = culture((384, 384), seed=options.seed), culture((768, 768), seed=options.seed + 1)
    with tempfile.TemporaryDirectory() as scratch, mock.patch("affseg.store.recent.remember"):
        affseg.train(project := Path(scratch) / "project", taught.raw, taught.labels, steps=TRAINING_STEPS)
        with contextlib.closing(Session(project)) as session:
            objects, classes = session.objects, session.object_classes
            session.jobs.delivered.connect(exit_on_failure)
            seconds_until(session, lambda: session.model.is_ready)
            session.results.segment(as_image(specimen.raw, ImageSpec()))
            seconds_until(session, lambda: objects.result)
            kinds = true_kinds(now := objects.result, specimen)
            print(f"{describe_machine()}. {now.count} simulated objects, {options.trials} draws of the clicks.\n")
            print(f"| Network | Right, mean | Right, worst | Features | Slowest refresh |\n{'|---' * 5}|")
            classes.add_class(KINDS[0])
            for network in (None, *options.networks):
                if network:
                    classes.use_network(network)
                features = seconds_until(session, lambda: not classes.is_busy)
                right, slowest = np.transpose([trial(session, classes, now, kinds, n) for n in range(options.trials)])
                cells = f"{right.mean():.1%} | {right.min():.1%} | {features:.1f} s | {slowest.max():.2f} s"
                print(f"| {network or 'our encoder'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
