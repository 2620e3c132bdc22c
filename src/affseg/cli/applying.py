"""What `affseg predict` and `affseg segment` share."""

import contextlib
from argparse import Namespace
from pathlib import Path

from affseg.cli.options import reading
from affseg.errors import InputError
from affseg.inference.affinity_format import AffinityHints
from affseg.pipelines.request import ApplyRequest
from affseg.settings.choices import parse_choices
from affseg.store.project import is_project


def request_of(options: Namespace) -> ApplyRequest:
    if _is_model(options.path):
        raise InputError(f"{options.path} is a model, and not an image. The order is MODEL PATH OUT.")
    return ApplyRequest(
        options.model,
        options.path,
        options.out,
        options.box,
        options.mask,
        options.overwrite,
        reading(options),
        parse_choices(dict(options.set)),
        options.device,
        options.scheduler,
        AffinityHints.given(options.offsets, options.polarity),
        options.trust,
        options.diameter,
    )


def _is_model(path: str) -> bool:
    with contextlib.suppress(OSError):
        return path.endswith(".safetensors") or is_project(Path(path))
    return False
