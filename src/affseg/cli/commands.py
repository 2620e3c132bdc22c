"""One function for each command. Those that run a network import torch themselves."""

import contextlib
import dataclasses
import importlib.util
import json
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from affseg.annotation.comparison import compare
from affseg.annotation.pair import Pair
from affseg.annotation.survey import Survey
from affseg.cli.console import Console
from affseg.errors import InputError
from affseg.geometry import format_shape
from affseg.progress import Watcher
from affseg.settings.choices import FIELDS, checked, format_value, has_trait, read_file, value_of
from affseg.settings.defaults import choose_settings
from affseg.store.image import Raster, Source
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project
from affseg.training.events import Budget
from affseg.workbench.arguments import gather_data, reading_options
from affseg.workbench.control import TrainingControl
from affseg.workbench.wording import describe_reading, describe_scores


def gui(options: Namespace) -> None:
    if not importlib.util.find_spec("napari"):
        raise InputError("The window needs napari and Qt. Install them with: pip install 'napari-affseg[pyqt5]'")
    from affseg.gui.launch import open_window, run_window

    raw = as_image(options.raw, _reading(options)) if options.raw else None
    labels = as_labels(options.labels, like=raw) if options.labels else None
    if options.project:
        Project(options.project)  # Refused here, before a window opens, if it cannot be a project.
    open_window(options.project, raw, labels, options.sample, checked(dict(options.set)), options.device)
    run_window()


def inspect(options: Namespace) -> None:
    image = as_image(options.path, _reading(options))
    result, lines = _properties(image), [f"{image.name}: {describe_reading(image)}"]
    lines.append(f"  axes {image.axes} (--axes changes them), type {image.dtype}, offset {format_shape(image.offset)}")
    if options.labels:
        labels = as_labels(options.labels, like=image)
        with Console() as console:
            facts = Survey([Pair(image, labels)], Watcher(console)).facts()
        settings = choose_settings(facts, {})
        derived = {key: value_of(settings, key) for key in FIELDS if has_trait(key, "derived")}
        result["labels"] = _properties(labels) | {"objects": facts.objects, "object_size": facts.object_size}
        result["settings"] = derived
        across = format_shape(round(size) for size in facts.object_size)
        lines += [f"{labels.name}: {labels.describe()}", f"  {facts.objects} objects, about {across} voxels across"]
        lines += ["Settings that follow from them:", *(f"  {k} = {format_value(v)}" for k, v in derived.items())]
    print(json.dumps(result) if options.json else "\n".join(lines))


def train(options: Namespace) -> None:
    budget, project = Budget(options.seconds, options.steps), Project(options.project)
    choices = checked(project.manifest.choices) | (read_file(options.settings) if options.settings else {})
    choices |= checked(dict(options.set) | ({} if options.seed is None else {"training.seed": options.seed}))
    data = gather_data(
        project,
        (options.raw, options.labels, options.mask),
        (options.val_raw, options.val_labels, options.val_mask),
        sparse=options.sparse,
        options=_reading(options),
    )
    from affseg.workbench.training_job import TrainingJob, TrainingRequest

    control = TrainingControl()
    with Console() as console, _interrupt_stops(control):
        TrainingJob(project, TrainingRequest(data, choices, budget, options.device), control, console).run()
    print(f"The model is in {project.folder}")


def predict(options: Namespace) -> None:
    image, choices = as_image(options.path, _reading(options)), checked(dict(options.set))
    from affseg.workbench.applying import predict_to, ready_model

    with Console() as console:
        model = ready_model(options.model, choices, options.device)
        outputs = predict_to(model, image, options.out, Watcher(console), overwrite=options.overwrite)
    print(f"Wrote {outputs.channels} channels to {options.out}")


def segment(options: Namespace) -> None:
    image, choices = as_image(options.path, _reading(options)), checked(dict(options.set))
    from affseg.workbench.applying import ready_model, segment_to

    with Console() as console:
        model = ready_model(options.model, choices, options.device)
        _, count = segment_to(model, image, options.out, Watcher(console), overwrite=options.overwrite)
    print(f"Wrote {count} objects to {options.out}")


def evaluate(options: Namespace) -> None:
    with Console() as console:
        scores = compare(options.segmentation, options.truth, Watcher(console))
    if options.json:
        print(
            json.dumps(dataclasses.asdict(scores) | {"ap50": scores.ap50, "mean_ap": scores.mean_ap, "voi": scores.voi})
        )
        return
    print(f"Objects             {describe_scores(scores)}")
    print("IoU                ", *(f"{threshold:5.2f}" for threshold in scores.ap), " mean")
    print("AP                 ", *(f"{ap:5.3f}" for ap in (*scores.ap.values(), scores.mean_ap)))
    print(f"VOI                 {scores.voi:.3f} (split {scores.voi_split:.3f}, merge {scores.voi_merge:.3f})")
    print(f"Adapted Rand error  {scores.rand_error:.3f}")


def _reading(options: Namespace) -> Source:
    return reading_options(options.axes, options.voxel_size, options.channels)


def _properties(image: Raster) -> dict[str, Any]:
    names = ("shape", "channels", "samples", "voxel_size", "offset", "unit", "axes", "axes_are_guessed")
    return {name: getattr(image, name) for name in names} | {"dtype": str(image.dtype)}


@contextlib.contextmanager
def _interrupt_stops(control: TrainingControl) -> Iterator[None]:
    """The first Ctrl-C ends training between two steps, as Stop does. The second does not wait for the last score."""

    def stop(*_: object) -> None:
        if control.stopping:
            raise KeyboardInterrupt
        print("\nStopping and saving...", file=sys.stderr)
        control.stop()

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
