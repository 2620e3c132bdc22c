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

from affseg.annotation.comparison import compare
from affseg.cli.console import Console
from affseg.cli.inspection import inspect_paths
from affseg.errors import InputError
from affseg.progress import Watcher
from affseg.settings.choices import checked, read_file
from affseg.store.image import Source
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project
from affseg.training.events import Budget
from affseg.workbench.arguments import Target, gather_data, gather_targets, reading_options
from affseg.workbench.control import TrainingControl
from affseg.workbench.wording import describe_scores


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
    with Console() as console:
        results, text = inspect_paths(options.path, options.labels, _reading(options), Watcher(console))
    print(json.dumps(results) if options.json else text)


def train(options: Namespace) -> None:
    budget, project = Budget(options.seconds, options.steps), Project(options.project)
    choices = checked(project.manifest.choices) | (read_file(options.settings) if options.settings else {})
    choices |= checked(dict(options.set)) | checked({} if options.seed is None else {"training.seed": options.seed})
    with Console() as console:
        data = gather_data(
            project,
            (options.raw, options.labels, options.mask),
            (options.val_raw, options.val_labels, options.val_mask),
            sparse=options.sparse,
            options=_reading(options),
            watcher=Watcher(console),
        )
        from affseg.workbench.training_job import TrainingJob, TrainingRequest

        request = TrainingRequest(data, choices, budget, options.device, check_labels=True)
        with _interrupt_stops(control := TrainingControl()):
            TrainingJob(project, request, control, console).run()
    print(f"The model is in {project.folder}")


def predict(options: Namespace) -> None:
    with Console() as console:
        choices, targets = checked(dict(options.set)), _targets(options, Watcher(console))
        from affseg.workbench.applying import predict_to, ready_model

        model = ready_model(options.model, targets, choices, options.device)
        for target in targets:
            console.result(f"Wrote {predict_to(model, target, Watcher(console)).channels} channels to {target.out}")


def segment(options: Namespace) -> None:
    with Console() as console:
        choices, targets = checked(dict(options.set)), _targets(options, Watcher(console))
        from affseg.workbench.applying import ready_model, segment_to

        model = ready_model(options.model, targets, choices, options.device)
        for target in targets:
            console.result(f"Wrote {segment_to(model, target, Watcher(console))[1]} objects to {target.out}")


def evaluate(options: Namespace) -> None:
    with Console() as console:
        scores = compare(options.segmentation, options.truth, Watcher(console))
    if options.json:
        summaries = {name: getattr(scores, name) for name in ("objects", "ap50", "mean_ap", "voi")}
        print(json.dumps(dataclasses.asdict(scores) | summaries))
        return
    print(f"Objects             {describe_scores(scores)}")
    print("IoU                ", *(f"{threshold:5.2f}" for threshold in scores.ap), " mean")
    print("AP                 ", *(f"{ap:5.3f}" for ap in (*scores.ap.values(), scores.mean_ap)))
    print(f"VOI                 {scores.voi:.3f} (split {scores.voi_split:.3f}, merge {scores.voi_merge:.3f})")
    print(f"Adapted Rand error  {scores.rand_error:.3f}")


def _reading(options: Namespace) -> Source:
    return reading_options(options.axes, options.voxel_size, options.channels)


def _targets(options: Namespace, watcher: Watcher) -> list[Target]:
    part = {"box": options.box, "mask": options.mask, "overwrite": options.overwrite}
    return gather_targets(options.path, options.out, **part, options=_reading(options), watcher=watcher)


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
