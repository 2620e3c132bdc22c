"""What `affseg inspect` and `affseg evaluate` print, as text or as JSON."""

import dataclasses
import json
import math
from typing import Any

from affseg.annotation.evaluation import Evaluation
from affseg.annotation.file_matching import match_images
from affseg.annotation.pair import Pair, check_alike
from affseg.annotation.survey import Survey
from affseg.geometry import UNIT_SYMBOLS, format_shape
from affseg.pipelines.messages import describe_scores
from affseg.pipelines.open_pairs import open_match
from affseg.progress import Monitor
from affseg.settings.choices import FIELDS, format_value, has_trait, value_of
from affseg.settings.defaults import choose_settings
from affseg.settings.fine_tuning import general_choices, suits_general
from affseg.store.browsing import describe_axes, levels_of, open_either
from affseg.store.image import ImageSpec, Raster

_PROPERTIES = ("shape", "channels", "samples", "voxel_size", "offset", "unit", "axes", "axes_are_guessed")


def describe_images(path: str, labels: str | None, spec: ImageSpec, monitor: Monitor, *, as_json: bool) -> str:
    """How an image is read. The JSON is an object, or for a glob a list of them."""
    matches = match_images(path, labels, None, monitor)
    pairs = [open_match(match, spec, monitor) for match in matches] if labels else []
    images: list[Raster] = [pair.raw for pair in pairs] or [open_either(match.image, spec) for match in matches]
    results = [_properties(image) for image in images]
    lines = []
    for number, image in enumerate(images):
        lines += _describe(image)
        if pairs:
            results[number]["labels"] = _properties(pairs[number].labels)
            lines.append(f"{pairs[number].labels.name}: {pairs[number].labels.describe()}")
    if pairs:
        lines += _add_survey(pairs, results, monitor)
    if as_json:
        return json.dumps(results if matches[0].name else results[0])
    return "\n".join(lines)


def describe_evaluation(scores: Evaluation, *, as_json: bool) -> str:
    if as_json:
        summaries = {name: getattr(scores, name) for name in ("objects", "ap50", "mean_ap", "voi")}
        fields = dataclasses.asdict(scores)
        del fields["unit"]
        if math.isnan(scores.surface_distance):
            fields["surface_distance"] = None  # JSON has no NaN.
        return json.dumps(fields | summaries)
    rows = {
        "Objects": describe_scores(scores),
        "IoU": " ".join(f"{threshold:5.2f}" for threshold in scores.ap) + "  mean",
        "AP": " ".join(f"{ap:5.3f}" for ap in (*scores.ap.values(), scores.mean_ap)),
        "VOI": f"{scores.voi:.3f} (split {scores.voi_split:.3f}, merge {scores.voi_merge:.3f})",
        "Adapted Rand error": f"{scores.rand_error:.3f}",
        "Surface distance": _describe_distance(scores),
    }
    return "\n".join(f"{title:20}{text}" for title, text in rows.items())


def _describe_distance(scores: Evaluation) -> str:
    if math.isnan(scores.surface_distance):
        return "not measured" if scores.found else "not measured, since no object was found"
    unit = UNIT_SYMBOLS[scores.unit] if scores.unit else "(pixels, or the unit of the voxel size)"
    return f"{scores.surface_distance:.4g} {unit}"


def _properties(image: Raster) -> dict[str, Any]:
    levels = [level.name for level in levels_of(image)]
    others = {"path": image.name, "dtype": str(image.dtype), "levels": levels, "notes": image.notes}
    return {name: getattr(image, name) for name in _PROPERTIES} | others


def _describe(image: Raster) -> list[str]:
    details = [f"Type {image.dtype}, offset {format_shape(image.offset)}.", describe_axes(image, "--axes")]
    details += [f"Coarser level {level.name}: {level.describe()}" for level in levels_of(image)[1:]]
    return [f"{image.name}: {image.describe()}", *(f"  {line}" for line in (*details, *image.notes))]


def _add_survey(pairs: list[Pair], results: list[dict[str, Any]], monitor: Monitor) -> list[str]:
    """Add what all the labels together say to each result, and return it as lines."""
    check_alike(pairs)
    facts = Survey(pairs, monitor).facts()
    settings = choose_settings(facts, general_choices(facts, {}) if suits_general(facts, {}) else {})
    derived = {key: value_of(settings, key) for key in FIELDS if has_trait(key, "derived")}
    for result in results:
        result["labels"] |= {"objects": facts.objects, "object_size": facts.object_size}
        result["settings"] = derived
    return [
        f"{facts.objects} objects, about {format_shape(map(round, facts.object_size))} voxels across.",
        "Settings that follow from them:",
        *(f"  {key} = {format_value(value)}" for key, value in derived.items()),
    ]
