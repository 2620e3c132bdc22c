"""Opening what is not one of our own models: another program's bioimage.io package, or no model at all."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from affseg.annotation.file_matching import match_images
from affseg.inference.affinity_format import AffinityHints
from affseg.inference.precomputed import axes_for
from affseg.network.exchange.package import Package, is_package
from affseg.progress import NO_MONITOR
from affseg.settings.choices import Choices
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image

if TYPE_CHECKING:
    import torch

    from affseg.inference.packaged import PackagedModel

#: In the place of a model, on the command line: the image holds affinities already.
NO_MODEL = "none"


def is_no_model(model: Any) -> bool:
    return model is None or (
        isinstance(model, str | os.PathLike) and str(model) == NO_MODEL and not Path(model).exists()
    )


def reading_for(model: Any, images: Any, layout: AffinityHints, options: ImageSpec) -> ImageSpec:
    """The user's `options`; and if the images are affinities, with axes that give each offset a channel."""
    if not is_no_model(model) or options.axes:
        return options
    first = as_image(match_images(images, None, None, NO_MONITOR)[0].image)
    return options.model_copy(update={"axes": axes_for(first, layout)})


def open_package(
    path: Path,
    layout: AffinityHints,
    choices: Choices,
    device: "torch.device",
    *,
    trust: bool,
    for_workers: str | None = None,
) -> "PackagedModel | None":
    """None unless `path` is a package from another program. Ours hold a model file, which needs no trust."""
    if not is_package(path) or (package := Package(path)).is_ours:
        return None
    from affseg.inference.packaged import PackagedModel

    return PackagedModel(package, layout, choices, device, trust=trust, for_workers=for_workers)
