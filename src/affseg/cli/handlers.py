"""A function `run_<name>` for each command. torch is imported only once the input has been accepted."""

import contextlib
import importlib.util
import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from affseg.annotation.evaluation import compare
from affseg.annotation.file_matching import match_images
from affseg.cli.console import Console, interrupt_stops
from affseg.cli.describe import describe_evaluation, describe_images
from affseg.errors import InputError
from affseg.inference.affinity_format import AffinityHints
from affseg.inference.predictor import AffinityModel
from affseg.pipelines.datatypes import TrainingRequest
from affseg.pipelines.inputs import (
    ExperimentInputs,
    Inputs,
    RunOptions,
    gather_inputs,
    gather_to_segment,
    image_spec,
    open_raw,
)
from affseg.pipelines.models import ModelWord, model_word, open_model, project_of
from affseg.pipelines.open_pairs import gather_data
from affseg.progress import NO_MONITOR, Monitor
from affseg.settings.choices import parse_choices, read_settings_file
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project, is_project
from affseg.store.saving import check_output, save
from affseg.text import counted
from affseg.training.control import TrainingControl
from affseg.training.events import Budget


def run_gui(args: Namespace, console: Console) -> None:
    if not importlib.util.find_spec("napari"):
        raise InputError('The window needs napari and Qt. Install them with: pip install "napari-affseg[pyqt6]"')
    from affseg.gui.launch import open_window, run_window

    raw = as_image(args.raw, _spec(args)) if args.raw else None
    labels = as_labels(args.labels, like=raw) if args.labels else None
    if args.project:
        Project(args.project)  # Refused here, before a window opens, if it cannot be a project.
    open_window(args.project, raw, labels, args.sample, parse_choices(dict(args.set)), args.device)
    run_window()


def run_inspect(args: Namespace, console: Console) -> None:
    console.result(describe_images(args.path, args.labels, _spec(args), console.monitor, as_json=args.json))


def run_train(args: Namespace, console: Console) -> None:
    budget = Budget(args.seconds, args.steps)
    project = Project(args.project)
    choices = parse_choices(project.manifest.choices)
    if args.settings:
        choices |= read_settings_file(args.settings)
    choices |= parse_choices(dict(args.set))
    if args.seed is not None:
        choices |= parse_choices({"training.seed": args.seed})
    # Of the processes that torchrun starts, only the first prints.
    is_main = "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"
    data = gather_data(
        project,
        (args.raw, args.labels, args.mask),
        (args.val_raw, args.val_labels, args.val_mask),
        _spec(args),
        console.monitor if is_main else NO_MONITOR,
        sparse=args.sparse,
        dots=args.dots,
    )
    from affseg.pipelines.train import train

    request = TrainingRequest(data, choices, budget, args.device, check_labels=True, start=args.start)
    control = TrainingControl()
    with interrupt_stops(control):
        train(project, request, control, console.monitor)
    if is_main:
        console.result(f"The model is in {project.folder}")


def run_pretrain(args: Namespace, console: Console) -> None:
    budget = Budget(args.seconds)
    project = Project(args.project)
    choices = parse_choices(project.manifest.choices) | parse_choices(dict(args.set))
    matches = (match for path in args.raw for match in match_images(path, None, None, console.monitor))
    raws = [open_raw(match.image, _spec(args), console.monitor) for match in matches]
    from affseg.pipelines.pretrain import pretrain

    control = TrainingControl()
    with interrupt_stops(control):
        pretrain(project, raws, choices, budget, args.device, control, console.monitor)
    console.result(f"{project.folder} is pretrained. 'affseg train' on it, with labels, starts from these weights.")


def run_predict(args: Namespace, console: Console) -> None:
    model, inputs = _model_and_inputs(args, console.monitor, gather_inputs)
    from affseg.pipelines.segment import predict_images

    predict_images(model, inputs, console.monitor, dtype=args.dtype).raise_for_failures()


def run_segment(args: Namespace, console: Console) -> None:
    model, inputs = _model_and_inputs(args, console.monitor, gather_to_segment, keep_outputs=args.keep_affinities)
    from affseg.pipelines.segment import segment_images
    from affseg.pipelines.segment_folder import segment_experiment

    if not isinstance(inputs, ExperimentInputs):
        segment_images(model, inputs, console.monitor).raise_for_failures()
        return
    result = segment_experiment(model, inputs, console.monitor, project_of(args.model))
    for file in result.files:
        console.result(f"Wrote {file}")
    result.raise_for_failures()


def run_outline(args: Namespace, console: Console) -> None:
    from affseg.pipelines import outline
    from affseg.pipelines.prompts import read_prompts

    image, out = open_raw(args.path, _spec(args), console.monitor), args.out.expanduser()
    rows = read_prompts(args.prompts, image)
    check_output(out, [image], overwrite=args.overwrite)
    if console.can_ask and outline.should_offer_sam():
        try:
            if console.confirm(outline.SAM_OFFER):
                outline.download_sam(console.monitor)
            else:
                outline.decline_sam()
        except InputError as error:
            console.monitor.notice(str(error))
    save(outline.outline_prompts(image, rows, args.device, console.monitor), out, console.monitor)
    console.result(f"Wrote the objects of {counted(len(rows), 'prompt')} to {out}")


def run_count(args: Namespace, console: Console) -> None:
    from affseg.pipelines.count import count_all

    out = args.out.expanduser()
    model = open_model(args.model, None, args.device, diameter=args.diameter, monitor=console.monitor)
    counted = count_all(model, args.path, out, _spec(args), console.monitor, overwrite=args.overwrite)
    console.result(f"Wrote {len(counted.dots)} dots to {out}")
    if len(counted.counts) > 1:
        console.result(counted.counts.to_string(index=False))


def run_evaluate(args: Namespace, console: Console) -> None:
    console.result(describe_evaluation(compare(args.segmentation, args.truth, console.monitor), as_json=args.json))


def run_measure(args: Namespace, console: Console) -> None:
    from affseg.pipelines.measure import counts_path, measure_all

    out = args.out.expanduser()
    inside = dict(args.inside)
    if len(inside) < len(args.inside):
        raise InputError("Two of --inside have the same name. Give each kind of object its own.")
    options = {"classes": args.classes, "inside": inside, "ring": args.ring, "overwrite": args.overwrite}
    measured = measure_all(args.labels, args.raw, out, _spec(args), console.monitor, **options)
    console.result(f"Wrote {len(measured.objects)} objects to {out}")
    if len(measured.counts) > 1:
        console.result(f"Wrote their number in each of {len(measured.counts)} pictures to {counts_path(out)}")


def run_export(args: Namespace, console: Console) -> None:
    from affseg.pipelines.export import export_file

    out = args.out.expanduser()
    export_file(args.model.expanduser(), out, args.format, console.monitor, overwrite=args.overwrite)
    console.result(f"Wrote {out}")


def _model_and_inputs(
    args: Namespace, monitor: Monitor, gather: Callable[..., Inputs], *, keep_outputs: bool = False
) -> tuple[AffinityModel, Inputs]:
    with contextlib.suppress(OSError):
        if args.path.endswith(".safetensors") or is_project(Path(args.path)):
            raise InputError(f"{args.path} is a model, and not an image. The order is MODEL PATH OUT.")
    choices = parse_choices(dict(args.set))
    hints = AffinityHints.parse(args.offsets, args.polarity)
    options = RunOptions(args.out, args.box, args.mask, keep_outputs, args.scheduler, args.overwrite)
    affinities = hints if model_word(args.model) is ModelWord.NONE else None
    inputs = gather(args.path, _spec(args), options, monitor, affinities)
    model = open_model(
        args.model,
        choices,
        args.device,
        diameter=args.diameter,
        hints=hints,
        trust=args.trust,
        on_cluster=bool(args.scheduler),
        monitor=monitor,
    )
    return model, inputs


def _spec(args: Namespace) -> ImageSpec:
    return image_spec(args.axes, args.voxel_size, args.channels)
