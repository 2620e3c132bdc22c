"""The work of the workbench's shorter jobs. Importing this loads torch, so it is imported in their threads."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from affseg.annotation.checks import check_labels
from affseg.errors import InputError
from affseg.inference.identity import identity_of
from affseg.inference.models import AnyModel, applicable, predictor_for
from affseg.inference.result import Segmentation
from affseg.inference.view import segment_box
from affseg.network.device_search import cpu_build_advice, device_name
from affseg.network.devices import CPU, describe_device, release_gpu_memory, take_cores
from affseg.network.model import Model, load_model
from affseg.network.unet import count_parameters
from affseg.pipelines.folder_tables import FolderTables
from affseg.pipelines.image_names import name_of
from affseg.pipelines.initial_weights import times_for
from affseg.pipelines.inputs import gather_batch
from affseg.pipelines.project_data import Data
from affseg.pipelines.result_store import prune, results_folder_of
from affseg.pipelines.run_options import RunOptions
from affseg.pipelines.segment import Segmenting, segment_into
from affseg.pipelines.segment_many import apply_to_all
from affseg.progress import Monitor
from affseg.session.events import Augmented, Checked, EngineReady, FolderSegmented, ModelReady, Segmented
from affseg.session.preview import View
from affseg.settings.choices import Choices, apply
from affseg.settings.defaults import StepTimes, choose_settings, resume_settings
from affseg.settings.schema import Settings
from affseg.store import recent
from affseg.store.image import Image, ImageSpec
from affseg.store.keys import key_of
from affseg.store.project import Project
from affseg.training.batches import Batches
from affseg.training.device_choice import choose_device, device_faults
from affseg.training.events import Budget
from affseg.training.training_set import Surveys, TrainingSet

_EXAMPLES = 6


@dataclass(frozen=True)
class Plan:
    """All but the data that decides the settings of the next training."""

    trained: Settings | None
    choices: Choices
    device: str | None
    budget: Budget


def warm_up(asked: str | None, monitor: Monitor) -> None:
    """Try the devices, and load what the first step would, so that the user does not wait after pressing Train."""
    faults, name = device_faults(), device_name(asked)
    devices = {each: describe_device(torch.device(each)) for each, fault in faults.items() if not fault}
    reasons = [reason for reason in (*faults.values(), cpu_build_advice()) if reason]
    if name not in (*faults, "auto"):
        reasons.insert(0, f"There is no device '{asked}' here. Choose one under Train > Settings.")
    monitor.report(EngineReady(devices, str(choose_device(None)), name if name in devices else None, tuple(reasons)))
    if reasons:
        monitor.notice(" ".join(reasons))
    monitor.check()
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)]).zero_grad()


def leave_a_core() -> None:
    """For this thread's work. torch's threads wait for one another, so one that the window holds up stalls them all."""
    cores = torch.get_num_threads()
    take_cores(max(cores - 1, 1), cores)


def load(path: Path, monitor: Monitor) -> None:
    """On the CPU. Whoever uses the model takes it to the device that is chosen then."""
    monitor.report(ModelReady(load_model(path, CPU)))


def check(data: Data, plan: Plan, monitor: Monitor) -> None:
    surveys = Surveys(data.training, data.validation, monitor.quiet())
    settings = _settings(surveys, plan)
    findings = tuple(check_labels(surveys.training, surveys.facts, settings, monitor))
    parameters = count_parameters(settings, data.training[0].raw.channels)
    monitor.report(Checked(surveys.facts, settings, parameters, findings, _times(surveys, plan)))


def augment(data: Data, plan: Plan, seed: int, monitor: Monitor) -> None:
    """One patch as it is, and then under several random augmentations."""
    surveys = Surveys(data.training, (), monitor.quiet())
    settings = apply(_settings(surveys, plan), {"training.batch": 1, "validation.share": 0})
    batches = Batches(TrainingSet(surveys, settings, None, (), monitor).sampler, settings, CPU)
    crop_raw, crop_codes, rng = batches.crops(seed)
    copies = (torch.from_numpy(np.repeat(crop, _EXAMPLES - 1, axis=0)) for crop in (crop_raw, crop_codes))
    raw, codes = batches.augmenter(next(copies), next(copies), rng)
    middle = [
        slice((c - p) // 2, (c + p) // 2) for c, p in zip(crop_codes.shape[1:], settings.training.patch, strict=True)
    ]

    def planes(plain: np.ndarray, changed: torch.Tensor) -> tuple[np.ndarray, ...]:
        return tuple(p if p.ndim == 2 else p[len(p) // 2] for p in (plain[*middle], *changed.numpy()))

    monitor.report(Augmented(planes(crop_raw[0, 0], raw[:, 0]), planes(crop_codes[0], codes)))


def segment_view(model: AnyModel, view: View, monitor: Monitor) -> None:
    """Of a volume, the planes around the one in view are segmented too, since they tell objects apart."""
    image, bounded = view.image, view.bounded(2048 if len(view.box.shape) == 2 else 640, planes=32)
    if bounded != view:
        monitor.notice("The view is large, so its middle was segmented. 'Whole image' does all of it.")
    box = bounded.box.grow([4 * (n == 1) for n in bounded.box.shape]) & image.box
    monitor.report(Segmented(segment_box(predictor_for(model, image, monitor), box, view.sample)))


def segment_whole(
    model: AnyModel, image: Image, project: Project, options: RunOptions, in_use: Path | None, monitor: Monitor
) -> Segmentation:
    """The result `in_use` is on screen, and is not deleted however old it is."""
    (box, mask), shelf = options.region(image), results_folder_of(project, image)
    # Another program's model is not stored with its result, so nothing could be predicted again.
    keep = options.keeps_outputs(image) or not isinstance(model, Model)
    project.update()
    if image.source.path and (name := name_of(project, image)):
        project.name_images({project.refer_to(image.source).key: name})
    recent.remember(project.folder)
    try:
        return segment_into(
            model, image, shelf, monitor, scheduler=options.scheduler, keep_outputs=keep, box=box, mask=mask
        )
    finally:
        prune(shelf, in_use)
        _release_memory(model)


def segment_folder(model: AnyModel, folder: Path, reading: ImageSpec, options: RunOptions, monitor: Monitor) -> None:
    # Named for the job, so that the same one goes on with its work and another does not meet it.
    mask = options.mask and identity_of(options.mask)
    job = key_of(applicable(model).identity, reading.model_dump(), options.box, mask, bool(options.keep_outputs))
    out = options.out or folder.parent / f"{folder.name}-objects-{job[:6]}" / "*.tif"
    place = out.parent if "*" in out.name else out
    if place.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"The results would be taken for images of {folder}. Under 'Save to', name another folder.")
    batch = gather_batch(
        folder / "*", out, box=options.box, mask=options.mask, overwrite=False, options=reading, monitor=monitor
    )
    product, tables = Segmenting(keep_affinities=bool(options.keep_outputs)), FolderTables(batch, monitor)
    outcome = apply_to_all(model, batch, product, tables.monitor, scheduler=options.scheduler, keep_ledger=True)
    _release_memory(model)
    files = tables.write(place, "measurements")
    monitor.report(FolderSegmented(place, tuple(outcome.written), outcome.failures, files))


def _release_memory(model: AnyModel) -> None:
    if isinstance(model, Model):
        release_gpu_memory(model.device)


def _times(surveys: Surveys, plan: Plan) -> StepTimes | None:
    return None if plan.trained else times_for(surveys.facts, plan.choices, choose_device(plan.device), plan.budget)


def _settings(surveys: Surveys, plan: Plan) -> Settings:
    if plan.trained:
        return resume_settings(plan.trained, surveys.facts, plan.choices)
    return choose_settings(surveys.facts, plan.choices, times=_times(surveys, plan), seconds=plan.budget.seconds)
