"""Training a project: choosing the network and its first weights, and running the loop. Loads torch."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch

from affseg.annotation.checks import check_labels
from affseg.annotation.dot_survey import dot_facts, object_diameters
from affseg.annotation.dots import DotLabels
from affseg.annotation.pair import Pair, check_images_alike
from affseg.annotation.voxel_classes import ClassLabels
from affseg.errors import InputError, NoObjectsError
from affseg.geometry import NANOMETERS
from affseg.inference.domain_shift import measure_pictures
from affseg.inference.general import load_general, with_channels
from affseg.network.device_lock import exclusive, released
from affseg.network.devices import CPU
from affseg.network.model import DotInfo, Model, ModelInfo, load_model
from affseg.network.outputs import DENSITY_HEAD
from affseg.network.transfer import InitialWeights, WeightTransfer, layer_of, transfer
from affseg.ops.certainty import GENERAL_CERTAINTY
from affseg.pipelines.datatypes import TrainingData, TrainingRequest
from affseg.pipelines.devices import choose_device
from affseg.pipelines.models import ModelWord, model_word
from affseg.pipelines.project import GENERAL_START, has_objects, open_pair, record_data, starting_point, training_lock
from affseg.pipelines.project_dots import store_dots
from affseg.pipelines.status import TrainingLog
from affseg.progress import NO_MONITOR, Monitor
from affseg.settings.choices import Choices, apply, changed_choices
from affseg.settings.defaults import DataFacts, choose_settings, resume_settings
from affseg.settings.fine_tuning import (
    counting_choices,
    fine_tuning_choices,
    general_choices,
    suits_general,
    with_shape_of,
)
from affseg.settings.layout import least_step_bytes
from affseg.settings.schema import Settings
from affseg.store.image import Image
from affseg.store.paths import listing
from affseg.store.project import Project
from affseg.text import counted, format_bytes
from affseg.training.checkpoints import checkpoint_to_resume
from affseg.training.control import TrainingControl
from affseg.training.counting_loop import CountingLoop
from affseg.training.device_trial import step_times_for
from affseg.training.distributed import InitialState, ProcessGroup, join_process_group, own_device
from affseg.training.dot_training_set import DotSurvey, DotTrainingSet
from affseg.training.events import Budget
from affseg.training.loop import TrainingLoop
from affseg.training.supervised_loop import SupervisedLoop
from affseg.training.trainer import Trainer
from affseg.training.training_set import Surveys, TrainingSet

#: How to follow the advice of a label check with flags instead of a brush.
_ADVICE_FOR_FLAGS = {
    "no background": "Here, --mask says where 0 is background. ",
    "blank planes": "Here, that is --sparse, with a --mask of the planes or areas that are complete. ",
    "unpainted": "Here, that is --sparse, with a --mask of where 0 is background. ",
}


def train(project: Project, request: TrainingRequest, control: TrainingControl, monitor: Monitor) -> Model:
    """Train or resume the project's network, alone or with the other processes of `torchrun`.

    Returns the best model. Bad input is refused before anything is written.
    """
    device = choose_device(own_device(request.device), monitor)
    with join_process_group(device) as process_group:
        if not process_group.is_main:
            return _train_replica(project, request, device, process_group)
        monitor = Monitor(TrainingLog(project, monitor.report), monitor.token)
        with training_lock(project), exclusive(device):
            return _build_loop(project, request, device, process_group, control, monitor).run(process_group)


def _build_loop(
    project: Project,
    request: TrainingRequest,
    device: torch.device,
    process_group: ProcessGroup,
    control: TrainingControl,
    monitor: Monitor,
) -> TrainingLoop:
    data, choices = request.data, request.choices
    for painting in request.paintings:
        painting.finish_object()
        painting.take_edits()
    dot_labels = request.dots or DotLabels(project)
    with released():
        raw, surveys, facts = _survey(project, data, dot_labels, monitor)
    classes = request.classes or ClassLabels(project)
    checkpoint = checkpoint_to_resume(project, monitor)
    start = None if checkpoint else _find_start(project, request, raw, facts, monitor)
    if checkpoint:
        if request.start:
            _check_same_start(project, request.start, checkpoint.info)
        trained, choices = _in_unit_of(raw, checkpoint.info, choices)
        info = _resumed_network(trained, raw, facts, choices)
    else:
        wanted = choices if surveys else counting_choices(choices, from_general=bool(start and start.is_general))
        # Another thread may be timing the device, and is waited for.
        with released():
            info = new_network(start, raw, facts, wanted, device, request.budget)

    _check_memory(info.settings, device)
    if checkpoint and changed_choices(trained.settings, choices):
        project.archive_copy_of_training()
        monitor.notice("Training goes on with other settings. The run up to here is kept, to compare with.")
    project.update(choices=choices)
    data = store_dots(project, dot_labels, data, monitor)
    record_data(project, data, monitor, request.copy_limit)
    if start and start.is_general and not project.general_path.exists():
        load_general().save(project.general_path)
    with released():
        dot_survey = DotSurvey(dot_labels, data.training)
    dot_cells = checkpoint.dot_cells if checkpoint else None
    training_set = None
    if surveys:
        if request.check_labels:
            _report_flaws(surveys, info.settings, monitor)
        held_back = project.manifest.held_back
        # A new run is scored on the objects that earlier ones were, so that they can be compared.
        if not (checkpoint or (held_back and held_back.held and project.archived_trainings())):
            held_back = None
        training_set = TrainingSet(surveys, info.settings, held_back, choices, monitor)
        training_set.add_classes(classes, checkpoint.class_cells if checkpoint else None)
        dots = training_set.add_dots(dot_survey, dot_cells)
        project.update(held_back=training_set.held_back)
        info = training_set.with_data_statistics(info)
        if start and training_set.classes:
            info = info.model_copy(update={"classes": tuple(training_set.classes.active.values())})
    else:
        # The user may have undone a gesture meanwhile.
        _check_can_teach(dot_survey)
        contrast, appearance = measure_pictures(
            [each[:2] for each in dot_survey.pictures], info.settings.data.percentiles
        )
        dots = DotTrainingSet(dot_survey, info.settings, dot_cells, contrast)
        info = dots.with_diameter(info.model_copy(update={"contrast": contrast, "appearance": appearance}))
    if dots.is_active and not checkpoint:
        info = info.model_copy(update={"dots": DotInfo(sigma=dot_survey.sigma)})
    is_anchored = bool(start) and _is_anchored(info, data.training)
    if is_anchored:
        settings = apply(info.settings, {"segment.certainty": choices.get("segment.certainty", GENERAL_CERTAINTY)})
        info = info.model_copy(update={"settings": settings})

    trainer = Trainer(info, (training_set or dots).sampler, device, monitor, process_group)
    if checkpoint:
        trainer.restore(checkpoint.tensors, checkpoint.info.step)
    elif start:
        transferred = transfer(start, info)
        trainer.start_from(transferred.weights, is_anchored=is_anchored)
        monitor.notice(_describe_transfer(start, transferred))
    _teach(trainer, training_set, dots)
    if process_group.size > 1:
        tensors = {name: tensor.cpu() for name, tensor in trainer.state().items()}
        held, class_cells = (training_set.held_back, training_set.class_cells) if training_set else (None, None)
        process_group.broadcast(InitialState(trainer.info, trainer.steps, tensors, held, class_cells, dots.held_back))
        monitor.notice(f"{process_group.size} processes train together, each on patches of its own.")
    run = (project, trainer, checkpoint, request.budget, control, monitor)
    if training_set:
        return SupervisedLoop(*run, training_set, request.paintings, choices)
    return CountingLoop(*run, dots, request.paintings)


def _survey(
    project: Project, data: TrainingData, labels: DotLabels, monitor: Monitor
) -> tuple[Image, Surveys | None, DataFacts]:
    """The first image; the surveys of the labelled objects, if any; and their facts, or else those of the dots."""
    raws = [pair.raw for pair in data.training] + [new.raw for new in data.new_dots]
    check_images_alike(raws)
    has_dots = data.new_dots or any(dotted and dotted.pictures for dotted in map(labels.on, data.training))
    if not has_dots or any(map(has_objects, data.training)):
        surveys = Surveys(data.training, data.validation, monitor, project.general_path)
        return raws[0], surveys, surveys.facts
    if data.validation:
        monitor.notice("The validation labels are not used: dots are scored on some of them that are held back.")
    if dotted := [picture for new in data.new_dots for picture in new.dotted]:
        return raws[0], None, dot_facts(dotted, object_diameters(dotted))
    survey = DotSurvey(labels, data.training)
    _check_can_teach(survey)
    return raws[0], None, survey.facts()


def _check_can_teach(survey: DotSurvey) -> None:
    if not survey.can_teach:
        raise NoObjectsError("There is nothing to learn from yet. Dot every object in a box, and mark it as complete.")


def _teach(trainer: Trainer, objects: TrainingSet | None, dots: DotTrainingSet) -> None:
    trainer.teach_dots(dots, counts_only=objects is None)
    if objects:
        trainer.teach_classes(objects.classes)


def _is_anchored(info: ModelInfo, pairs: Iterable[Pair]) -> bool:
    """Whether a new network stays close to its start, since that outlines the image and painting corrects it."""
    is_first_guess = info.started_from_general and info.settings.ndim == 2 and not (info.classes or info.dots)
    return is_first_guess and all(pair.sparse for pair in pairs)


def _train_replica(project: Project, request: TrainingRequest, device: torch.device, group: ProcessGroup) -> Model:
    """Take the main process's steps in another rank, which neither validates nor writes. Returns the last model."""
    state: InitialState = group.broadcast()
    settings, pairs = state.info.settings, request.data.training
    if request.data.new_dots:
        project.reload()
        pairs = [open_pair(project, record) for record in project.manifest.training]
    training_set = None
    if state.info.can_segment:
        surveys = Surveys(pairs, (), NO_MONITOR, project.general_path)
        training_set = TrainingSet(surveys, settings, state.held_back, (), NO_MONITOR)
        training_set.add_classes(ClassLabels(project), state.class_cells)
    dots = DotTrainingSet(DotSurvey(DotLabels(project), pairs), settings, state.dot_cells, state.info.contrast)
    with contextlib.closing(Trainer(state.info, (training_set or dots).sampler, device, NO_MONITOR, group)) as trainer:
        trainer.restore(state.tensors, state.steps)
        _teach(trainer, training_set, dots)
        trainer.follow()
        return trainer.freeze()


def _check_same_start(project: Project, wanted: Path, trained: ModelInfo) -> None:
    """Repeating the command that began a training resumes it. Any other start is refused."""
    word, path = model_word(wanted), wanted.expanduser()
    if word is ModelWord.NONE:
        is_same = trained.started_from is None
    elif word is ModelWord.GENERAL:
        is_same = trained.started_from_general
    else:
        is_same = trained.started_from == _read_start(path, "").fingerprint or path.resolve() == project.folder
    if not is_same:
        raise InputError(
            f"{project.folder} has been trained already, and did not start from {wanted}. "
            "Leave that model out to resume; or start training over, or use a new project, to start from it."
        )


def _find_start(
    project: Project, request: TrainingRequest, raw: Image, facts: DataFacts, monitor: Monitor
) -> InitialWeights | None:
    """The weights of the model that is asked for, or of the project's starting point, or of the general model."""
    wanted, channels = request.start, raw.channels
    if wanted and not model_word(wanted):
        return _read_start(wanted.expanduser(), str(wanted))
    point = starting_point(project, wanted)
    if point == GENERAL_START:
        return _general_start(project, channels)
    if point:
        return _read_start(point.path, point.name)
    if wanted or not suits_general(facts, request.choices):
        return None
    try:
        return _general_start(project, channels)
    except InputError as error:
        monitor.notice(f"{error} This training starts from scratch.")
        return None


def _read_start(path: Path, name: str) -> InitialWeights:
    model = load_model(path, CPU, allow_pretrained=True)
    return InitialWeights(name, model.network.state_dict(), model.info)


def _general_start(project: Project, channels: int) -> InitialWeights:
    """The general model for so many `channels`: the `project`'s own copy, if it has one."""
    model = with_channels(load_general(project.general_path), channels)
    return InitialWeights(GENERAL_START.name, model.network.state_dict(), model.info, is_general=True)


def new_network(
    start: InitialWeights | None, raw: Image, facts: DataFacts, choices: Choices, device: torch.device, budget: Budget
) -> ModelInfo:
    """A network that suits the data, the device and any time limit, and that the weights of `start` fit."""
    if start and start.info:
        choices = with_shape_of(start.info.settings, facts, choices)
    if start and start.is_general:
        choices = general_choices(facts, choices)
    times = step_times_for(facts, choices, device, budget)
    info = ModelInfo.of(choose_settings(facts, choices, times=times, seconds=budget.seconds), raw)
    settings = info.settings
    if not start:
        if settings.training.freeze_encoder:
            raise InputError(
                "The encoder is to be frozen (training.freeze_encoder), but it has learned nothing yet. "
                "Start from an earlier model or from pretraining, or turn that setting off."
            )
        return info
    transferred = transfer(start, info)
    if not (transferred.copied or transferred.adapted):
        raise InputError(
            f"None of the weights of {start.name} fits this network. "
            "Leave the network's settings on automatic, so that it takes that model's shape, or start from another."
        )
    is_whole = not (transferred.fresh or start.is_general)
    if is_whole and start.info and not start.info.pretraining and start.info.channels == info.channels:
        inherited = fine_tuning_choices(start.info.settings, settings, facts)
        settings = apply(settings, {key: value for key, value in inherited.items() if key not in choices})
    return info.model_copy(update={"settings": settings, "started_from": start.fingerprint})


def _in_unit_of(raw: Image, trained: ModelInfo, choices: Choices) -> tuple[ModelInfo, Choices]:
    """`trained` and `choices` with their one length, the descriptors' sigma, converted to the unit of `raw`."""
    pixel = trained.voxel_size[-1]
    factor = NANOMETERS[trained.unit] / NANOMETERS[raw.unit] if trained.unit and raw.unit else 1.0
    is_comparable = bool(trained.unit) == bool(raw.unit) and 1 / 8 <= pixel * factor / raw.voxel_size[-1] <= 8
    if not is_comparable:
        # One of the calibrations was missing or wrong, so the sigma stays as many pixels.
        factor = raw.voxel_size[-1] / pixel
    sigma = trained.settings.targets.descriptor_sigma
    converted = {"targets.descriptor_sigma": float(f"{sigma * factor:.12g}")}
    is_carried_over = choices.get("targets.descriptor_sigma") == sigma
    info = trained.model_copy(update={"settings": apply(trained.settings, converted)})
    return info, choices | converted if is_carried_over else choices


def _check_memory(settings: Settings, device: torch.device) -> None:
    """A GPU refuses what it cannot hold. The system instead swaps, or ends the process without a word."""
    needed, total = least_step_bytes(settings), psutil.virtual_memory().total
    if device.type != "cuda" and needed > total:
        raise InputError(
            f"A training step would take over {format_bytes(needed)}, and this computer has {format_bytes(total)}. "
            "Lower training.patch, training.batch or network.width; training.accumulate adds up smaller batches."
        )


def _resumed_network(trained: ModelInfo, raw: Image, facts: DataFacts, choices: Choices) -> ModelInfo:
    """The `trained` network, with new values for the settings that may still change."""
    if not trained.reads(raw):
        channels = counted(trained.channels, "channel")
        raise InputError(
            f"This project's network was trained on {len(trained.voxel_size)}D images with {channels}, "
            f"but {raw.name} is {raw.describe()}. Start training over, or use a new project."
        )
    info = ModelInfo.of(resume_settings(trained.settings, facts, choices), raw)
    return info.model_copy(update={name: getattr(trained, name) for name in ("classes", "started_from", "dots")})


def _report_flaws(surveys: Surveys, settings: Settings, monitor: Monitor) -> None:
    for finding in check_labels(surveys.training, surveys.facts, settings, monitor):
        number, sample, voxel = finding.places[0]
        labels = surveys.training.pairs[number].labels
        place = f"picture {sample} of {labels.name}" if labels.samples > 1 else labels.name
        monitor.notice(f"{finding.text} {_ADVICE_FOR_FLAGS.get(finding.kind, '')}See {voxel} in {place}.")


def _describe_transfer(start: InitialWeights, transferred: WeightTransfer) -> str:
    if start.is_general and {*map(layer_of, transferred.fresh)} <= {DENSITY_HEAD.layer}:
        return f"Starting from {start.name}."

    def layers(names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(map(layer_of, names)))

    changed = layers((*transferred.adapted, *transferred.fresh))
    same = [layer for layer in layers(transferred.copied) if layer not in changed]
    lists = {
        "Adapted": layers(transferred.adapted),
        "Starting from random weights": layers(transferred.fresh),
        "Not used": [layer for layer in layers(transferred.unused) if layer not in changed],
    }
    details = "".join(f" {what}: {listing(names, 40)}." for what, names in lists.items() if names)
    return f"Starting from {start.name}: {len(same)} of {len(same) + len(changed)} layers fit as they are.{details}"
