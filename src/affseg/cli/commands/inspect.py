"""`affseg inspect`."""

import json
from argparse import Namespace
from typing import Any

from affseg.annotation.file_matching import match_images
from affseg.annotation.pair import Pair, check_alike
from affseg.annotation.survey import Survey
from affseg.cli.console import Console
from affseg.cli.options import reading
from affseg.geometry import format_shape
from affseg.pipelines.open_pairs import open_match
from affseg.progress import Monitor
from affseg.settings.choices import FIELDS, format_value, has_trait, value_of
from affseg.settings.defaults import choose_settings
from affseg.store.browsing import describe_axes, levels_of
from affseg.store.image import ImageSpec, Raster
from affseg.store.opening import as_image

_PROPERTIES = ("shape", "channels", "samples", "voxel_size", "offset", "unit", "axes", "axes_are_guessed")


def run(options: Namespace) -> None:
    with Console() as console:
        results, text = _inspect(options.path, options.labels, reading(options), Monitor(console))
    print(json.dumps(results) if options.json else text)


def _inspect(path: str, labels: str | None, options: ImageSpec, monitor: Monitor) -> tuple[Any, str]:
    """A mapping for an image, or a list of them for a glob; and the same for people to read."""
    matches = match_images(path, labels, None, monitor)
    pairs = [open_match(match, options, monitor) for match in matches] if labels else []
    images = [pair.raw for pair in pairs] or [as_image(match.image, options) for match in matches]
    results, lines = [_properties(image) for image in images], []
    for number, image in enumerate(images):
        lines += _describe(image)
        if pairs:
            results[number]["labels"] = _properties(pairs[number].labels)
            lines.append(f"{pairs[number].labels.name}: {pairs[number].labels.describe()}")
    if pairs:
        lines += _add_survey(pairs, results, monitor)
    return results if matches[0].name else results[0], "\n".join(lines)


def _properties(image: Raster) -> dict[str, Any]:
    levels = [level.name for level in levels_of(image)]
    others = {"path": image.name, "dtype": str(image.dtype), "levels": levels, "notes": image.stored.notes}
    return {name: getattr(image, name) for name in _PROPERTIES} | others


def _describe(image: Raster) -> list[str]:
    details = [f"Type {image.dtype}, offset {format_shape(image.offset)}.", describe_axes(image, "--axes")]
    details += [f"Coarser level {level.name}: {level.describe()}" for level in levels_of(image)[1:]]
    return [f"{image.name}: {image.describe()}", *(f"  {line}" for line in (*details, *image.stored.notes))]


def _add_survey(pairs: list[Pair], results: list[dict[str, Any]], monitor: Monitor) -> list[str]:
    """Add what all the labels together say to each result, and return it as lines."""
    check_alike(pairs)
    facts = Survey(pairs, monitor).facts()
    settings = choose_settings(facts, {})
    derived = {key: value_of(settings, key) for key in FIELDS if has_trait(key, "derived")}
    for result in results:
        result["labels"] |= {"objects": facts.objects, "object_size": facts.object_size}
        result["settings"] = derived
    return [
        f"{facts.objects} objects, about {format_shape(map(round, facts.object_size))} voxels across.",
        "Settings that follow from them:",
        *(f"  {key} = {format_value(value)}" for key, value in derived.items()),
    ]
