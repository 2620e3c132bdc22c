"""Opening whatever the user names as a model. torch is loaded only by calling `open_model`."""

from __future__ import annotations

import math
import os
from enum import StrEnum
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

from affseg.errors import InputError
from affseg.inference.affinity_format import NO_HINTS, AffinityHints
from affseg.inference.precomputed import PrecomputedAffinities
from affseg.inference.predictor import AffinityModel
from affseg.inference.threshold import ThresholdModel
from affseg.network.exchange.package import Package, is_package
from affseg.progress import NO_MONITOR, Monitor
from affseg.settings.choices import Choices, parse_choices, watershed_choices
from affseg.store.project import Project, is_project

if TYPE_CHECKING:
    from affseg.network.model import Model


class ModelWord(StrEnum):
    """The words that may stand in the place of a model's path."""

    #: The image holds affinities already; or, as the start of training, random weights.
    NONE = "none"
    #: The model that ships with the package.
    GENERAL = "general"
    #: Otsu's threshold and a watershed, with no network.
    THRESHOLD = "threshold"


def model_word(model: object) -> ModelWord | None:
    """The word that `model` is, if it is one. A path that exists wins over the word."""
    if model is None:
        return ModelWord.NONE
    if isinstance(model, str | os.PathLike) and str(model) in list(ModelWord) and not Path(model).exists():
        return ModelWord(str(model))
    return None


def open_model(
    model: Model | str | os.PathLike[str] | None,
    choices: Choices | None = None,
    device: str | None = "cpu",
    *,
    diameter: float | None = None,
    hints: AffinityHints = NO_HINTS,
    trust: bool = False,
    on_cluster: bool = False,
    monitor: Monitor = NO_MONITOR,
) -> AffinityModel:
    """A `ModelWord`, a project, a model file, a bioimage.io package or an open model, ready to apply to images.

    `choices` are watershed settings, and `diameter` is that of the objects to find, in pixels. `hints` and `trust` are
    for other programs' models. If `on_cluster`, `device` is the workers', and this computer need not have one.
    """
    choices = choices or {}
    if diameter is not None:
        if isinstance(diameter, bool) or not isinstance(diameter, Real) or not 0 < diameter < math.inf:
            raise InputError(f"The diameter cannot be {diameter!r}. Give a typical object's width in pixels, above 0.")
        diameter = float(diameter)
    if model_word(model) is ModelWord.NONE:
        _refuse_diameter(diameter, "Precomputed affinities")
        return PrecomputedAffinities(hints, choices)
    if model_word(model) is ModelWord.THRESHOLD:
        _refuse_hints(hints)
        return ThresholdModel(choices, diameter)

    from affseg.inference.general import GeneralModel, load_general
    from affseg.inference.own_model import OwnModel
    from affseg.network.model import Model, load_model
    from affseg.pipelines.devices import choose_device

    local_name = "cpu" if on_cluster else device
    is_general = model_word(model) is ModelWord.GENERAL
    if is_general:
        own = load_general().adjusted(choices, choose_device(local_name, monitor))
    elif isinstance(model, Model):
        own = model.adjusted(choices, choose_device(local_name, monitor) if local_name else None)
    elif isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        local_device = choose_device(local_name, monitor)
        # Our own packages hold a model file, which needs no trust.
        package = Package(path) if is_package(path) else None
        if package and not package.is_ours:
            from affseg.inference.packaged import PackagedModel

            _refuse_diameter(diameter, "Other programs' models")
            return PackagedModel(package, hints, choices, local_device, trust=trust, for_workers=device)
        own = load_model(path, local_device).adjusted(project_watershed(path) | choices)
    else:
        raise InputError(f"Expected a model, or the path of one, not {type(model).__name__}.")
    _refuse_hints(hints)
    return GeneralModel(own, device, diameter) if is_general else OwnModel(own, device, diameter)


def project_of(model: object) -> Project | None:
    """The project that the user has named as the `model`, if they have."""
    path = Path(model).expanduser() if isinstance(model, str | os.PathLike) else None
    return Project(path) if path and is_project(path) else None


def project_watershed(path: Path) -> Choices:
    """The watershed settings that the user chose in the project at `path`. Empty if it is no project."""
    return watershed_choices(parse_choices(Project(path).manifest.choices)) if is_project(path) else {}


def _refuse_diameter(diameter: float | None, subject: str) -> None:
    if diameter:
        raise InputError(f"{subject} state no size of objects to resample to. Leave the diameter out.")


def _refuse_hints(hints: AffinityHints) -> None:
    if hints != NO_HINTS:
        raise InputError("This model knows its own offsets and polarity. Leave those out, or give 'none' as the model.")
