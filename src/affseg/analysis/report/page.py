"""The report's sections, put together as one page."""

import contextlib
import datetime
import json
import platform
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from affseg.analysis.measuring.colouring import Bins
from affseg.analysis.measuring.columns import format_value, title_of
from affseg.analysis.measuring.object_matches import COLOURS
from affseg.analysis.report import figures
from affseg.analysis.report.contents import CheckedCount, ReportContents
from affseg.analysis.report.markup import grid, tag
from affseg.analysis.report.methods import papers_in, write_methods
from affseg.store.atomic import write_bytes
from affseg.store.image import Raster

COUNT_HEADING = "Check of the count"
_PACKAGES = ("napari-affseg", "napari", "torch", "bioimage-cpp", "numpy", "scipy", "pandas", "zarr")
_SUMMARISED = ("area", "volume", "perimeter", "surface", "axis_", "mean_", "total_", "max_", "confidence", "neighbours")
_PLOTTED = ("area", "volume", "axis_major", "mean_", "confidence", "neighbours")
_MAX_PLOTS, _MAX_LISTED = 6, 200
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2126; max-width: 860px; margin: 2em auto; padding: 0 1em; }
h1, td, li { overflow-wrap: anywhere; }
h1 { margin-bottom: 0; }
h2 { font-size: 1.2em; border-bottom: 1px solid #ccd; margin-top: 1.8em; break-after: avoid; }
table { border-collapse: collapse; margin: .6em 0; font-size: 14px; }
th, td { text-align: left; vertical-align: top; padding: 1px 20px 1px 0; }
td:first-child { min-width: 9em; }
.numbers :is(th, td):not(:first-child) { text-align: right; font-variant-numeric: tabular-nums; }
.figures { display: grid; grid-template-columns: repeat(3, 1fr); gap: 12px; margin: 12px 0; }
.pair { grid-template-columns: repeat(2, 1fr); }
.settings { columns: 2; }
.settings table { font-size: 12px; margin: 0 0 1em; break-inside: avoid; }
.settings td:first-child { min-width: 17em; }
figure { margin: 0; break-inside: avoid; }
figcaption, .note { font-size: 13px; color: #56606b; }
figcaption { text-align: center; overflow-wrap: anywhere; }
.warning { color: #a4480b; }
.wide { overflow-x: auto; } .wide td { white-space: nowrap; }
img, svg { width: 100%; display: block; }
svg { fill: #35618f; } svg text { fill: #56606b; font-size: 11px; }
.curve, .axis, .mark { fill: none; stroke: #56606b; } .curve { stroke: #35618f; } .mark { stroke-dasharray: 3; }
"""


def write_report(contents: ReportContents, path: Path) -> None:
    sections = {
        "Methods": _methods,
        "Data": _data,
        "Examples": _examples,
        "Measurements": _measurements,
        COUNT_HEADING: lambda contents: count_section(contents.checked_count),
        "Compared with the truth": _comparison,
        "Training": _training,
        "Settings": _settings,
    }
    parts = {heading: section(contents) for heading, section in sections.items()}
    write_page(contents.title, parts | {"Versions": versions()}, path)


def write_page(title: str, sections: Mapping[str, Iterable[Element]], path: Path) -> None:
    """Write one file of HTML that needs no other. A section without elements is left out."""
    written = f"Written on {datetime.datetime.now().astimezone():%Y-%m-%d at %H:%M %Z}"
    body = tag("body", tag("h1", title), tag("p", written, class_="note"))
    for heading, section in sections.items():
        if parts := list(section):
            body.append(tag("section", tag("h2", heading), *parts))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", title),
        tag("style", _STYLE),
    )
    page = "<!DOCTYPE html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", method="html")
    write_bytes(path, page.encode(errors="replace"))


def _methods(contents: ReportContents) -> Iterator[Element]:
    text = write_methods(contents)
    yield tag("p", text)
    entries = (tag("li", f"{p.citation} ", tag("a", p.address, href=p.address)) for p in papers_in(text))
    yield tag("ul", *entries, class_="note")


def _data(contents: ReportContents) -> Iterator[Element]:
    roles: list[tuple[str, Raster]] = [
        *(("Image", image) for image in contents.images),
        ("Objects", contents.table.labels),
    ]
    if training := contents.training:
        for purpose, pairs in (("Training", training.pairs), ("Validation", training.validation)):
            for pair in pairs:
                roles += [(f"{purpose} image", pair.raw), (f"{purpose} labels", pair.labels)]
    yield grid((role, data.source.path or data.name, data.describe()) for role, data in roles[:_MAX_LISTED])
    if len(roles) > _MAX_LISTED:
        yield tag("p", f"The project lists the other {len(roles) - _MAX_LISTED:,}.", class_="note")


def _examples(contents: ReportContents) -> Iterator[Element]:
    for row in figures.examples(contents):
        yield tag("div", *row, class_="figures pair" if len(row) == 2 else "figures")


def _measurements(contents: ReportContents) -> Iterator[Element]:
    rows, unit, labels = contents.table.rows, contents.table.unit, contents.table.labels
    yield tag("p", f"Objects: {len(rows):,}. At the border of the image: {rows['touches_border'].sum():,}.")
    if not len(rows):
        return
    if "class" in rows:
        classes = ((str(name), f"{count:,}") for name, count in rows["class"].value_counts().items())
        yield grid(classes, ("Class", "Objects"), "numbers")
    summary = rows[[name for name in rows if name.startswith(_SUMMARISED)]].astype(float).describe()
    measures = {"mean": "Mean", "std": "SD", "min": "Least", "50%": "Median", "max": "Most"}
    lines = ((title_of(name, unit), *map(format_value, summary[name][list(measures)])) for name in summary)
    yield grid(lines, ("", *measures.values()), "numbers")
    plotted = [name for name in rows if name.startswith(_PLOTTED)][:_MAX_PLOTS]
    yield tag("div", *(figures.histogram(Bins.of(rows[n]), title_of(n, unit)) for n in plotted), class_="figures")
    if 1 < labels.samples <= _MAX_LISTED:
        counts = rows["sample"].value_counts().reindex(range(labels.samples), fill_value=0)
        yield tag("p", "Objects in each picture: " + ", ".join(map(str, counts)), class_="note")


def count_section(checked: CheckedCount | None) -> Iterator[Element]:
    if checked:
        yield tag("p", checked.statement) if checked.applies else tag("p", checked.statement, class_="warning")
        yield tag("p", checked.method, class_="note")


def _comparison(contents: ReportContents) -> Iterator[Element]:
    if not (matches := contents.matches):
        return
    key = tag("p")
    for status, count in matches.counts.items():
        swatch = tag("span", "■", style=f"color: {COLOURS[status]}")
        key.append(tag("span", swatch, f" {count:,} {status.name.lower()} \u2003"))
    scores = matches.scores
    figures_of_merit = {
        "Average precision at an IoU of 0.5 (best at 1)": scores.ap50,
        "Average precision over IoUs of 0.5 to 0.95": scores.mean_ap,
        "Variation of information, in bits (best at 0)": scores.voi,
        "… from splits": scores.voi_split,
        "… from merges": scores.voi_merge,
        "Adapted Rand error (best at 0)": scores.rand_error,
    }
    yield from (key, grid(((name, f"{value:.3f}") for name, value in figures_of_merit.items()), kind="numbers"))
    warning = "If the network was trained on these labels, the scores say little about other images."
    yield tag("p", f"The truth is {matches.truth_name}. {warning if contents.corrected else ''}", class_="note")


def _training(contents: ReportContents) -> Iterator[Element]:
    training = contents.training
    if not (contents.model and training and training.curves):
        return
    step = contents.model.step
    steps = [point.step for point in training.curves]
    titles = {"loss": "Loss"}
    if training.scored_by(steps[-1]):
        titles |= {"ap50": "Average precision", "voi": "Variation of information"}
    curves = {title: [getattr(point, name) for point in training.curves] for name, title in titles.items()}
    plots = (figures.curve(steps, values, f"{title}, by step", mark=step) for title, values in curves.items())
    yield tag("div", *plots, class_="figures")
    yield tag("p", f"The objects come from the weights of step {step:,}, at the dashed line.")
    if point := training.scored_by(step):
        yield tag(
            "p",
            f"At step {point.step:,}, on labels that were not trained on, the average precision was {point.ap50:.2f} "
            f"and the variation of information {point.voi:.2f} bits. Those labels also chose the model and its "
            "watershed, so new images may score a little worse. Corrections are not counted.",
        )


def _settings(contents: ReportContents) -> Iterator[Element]:
    if not contents.corrected:
        return
    groups = contents.corrected.segmentation.settings.model_dump()
    if contents.model:
        groups = contents.model.settings.model_dump() | {group: groups[group] for group in ("data", "segment")}
    unused = {"snapshots"} if contents.model and contents.model.pretraining else {"snapshots", "pretrain"}
    used = [group for group in groups if group not in unused] if contents.model else ["segment"]
    tables = (grid((f"{group}.{key}", json.dumps(value)) for key, value in groups[group].items()) for group in used)
    yield tag("div", *tables, class_="settings")
    if contents.model:
        yield tag("p", "If training was continued with other settings, these are the last.", class_="note")


def versions() -> Iterator[Element]:
    packages = []
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            packages.append(f"{name} {metadata.version(name)}")
    yield tag("p", ", ".join([*packages, f"Python {platform.python_version()}", platform.platform(terse=True)]))
