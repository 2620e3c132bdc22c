"""The report's plots, as SVG, and its example pictures, as PNG inside the page."""

import base64
import io
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image as Pillow
from PIL import ImageColor

from affseg.analysis.measuring.colouring import Bins
from affseg.analysis.measuring.columns import format_value
from affseg.analysis.measuring.object_matches import COLOURS
from affseg.analysis.report.contents import ReportContents
from affseg.analysis.report.markup import figure, tag
from affseg.annotation.placement import PlacedLabels
from affseg.geometry import UNIT_SYMBOLS, Box, format_shape, with_z
from affseg.store.image import Image

_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 252, 8, 128
_MAX_POINTS = 500
_EXAMPLES, _SIDE = 3, 320
_OUTLINE = (255, 160, 30)


def curve(steps: Sequence[float], values: Sequence[float], title: str, *, mark: float) -> Element:
    """A line plot with a dashed line at the step `mark`. Values that are not finite are left out."""
    known = np.array([steps, values])[:, np.isfinite(values)]
    x, y = known[:, :: 1 + known.shape[1] // _MAX_POINTS]
    last, top = max(*steps, mark, 1), float(y.max(initial=0)) or 1
    places = list(zip(_to_x(x, 0, last), _to_y(y, top), strict=True))
    parts = [tag("polyline", points=" ".join(f"{a},{b}" for a, b in places), class_="curve")]
    parts += [tag("circle", cx=a, cy=b, r=2) for a, b in places if len(places) < 40]
    parts.append(tag("path", d=f"M{_to_x(np.array(mark), 0, last)},{_TOP}V{_BOTTOM}", class_="mark"))
    return _plot(parts, 0, last, top, title)


def histogram(bins: Bins, title: str) -> Element:
    edges = np.arange(len(bins.counts) + 1) if bins.edges is None else bins.edges
    x, top = _to_x(edges, edges[0], edges[-1]), int(bins.counts.max()) or 1
    bars = zip(x[:-1], x[1:], _to_y(bins.counts, top), strict=True)
    path = "".join(f"M{left + 0.4:.1f},{_BOTTOM}V{y}H{right - 0.4:.1f}V{_BOTTOM}z" for left, right, y in bars)
    # The bars of whole numbers are named by those, and not by their edges.
    inset = 0.5 if edges[1] - edges[0] == 1 and edges[0] % 1 == 0.5 else 0.0
    return _plot([tag("path", d=path)], edges[0] + inset, edges[-1] - inset, top, title)


def _plot(parts: list[Element], low: float, high: float, top: float, title: str) -> Element:
    parts.append(tag("path", d=f"M{_LEFT},{_TOP}V{_BOTTOM}H{_RIGHT}", class_="axis"))
    for value, x, side in ((low, _LEFT, "start"), (high, _RIGHT, "end")):
        parts.append(tag("text", format_value(value), x=x, y=_BOTTOM + 14, text_anchor=side))
    for value, y in ((0, _BOTTOM), (top, _TOP + 6)):
        parts.append(tag("text", format_value(value), x=_LEFT - 4, y=y, text_anchor="end"))
    return figure(tag("svg", *parts, viewBox="0 0 260 146", role="img", aria_label=title), title)


def _to_x(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.round(_LEFT + (values - low) / (high - low) * (_RIGHT - _LEFT), 1)


def _to_y(values: np.ndarray, top: float) -> np.ndarray:
    return np.round(_BOTTOM - values / top * (_BOTTOM - _TOP), 1)


def examples(contents: ReportContents) -> Iterator[list[Element]]:
    """A row of pictures for each of a few places, which are spread evenly over the objects and not picked by eye."""
    table, matches = contents.table, contents.matches
    image = contents.images[0] if contents.images else Image(table.labels.stored, table.labels.source)
    objects = PlacedLabels(table.labels, image)
    for sample, box in _example_boxes(contents, objects, image):
        ids = objects.read(box, sample).reshape(box.shape[-2:])
        plain = _grey(image.read(box, sample).reshape(-1, *ids.shape) if contents.images else (ids > 0)[None])
        row = [_picture(plain, _describe(image, sample, box)), _picture(with_outlines(plain, ids), "The objects")]
        if matches:
            statuses = PlacedLabels(matches.picture, image).read(box, sample).reshape(ids.shape)
            for status, colour in COLOURS.items():
                plain[statuses == status] = 0.3 * plain[statuses == status] + 0.7 * np.array(ImageColor.getrgb(colour))
            row.append(_picture(plain, "Compared with the truth"))
        yield row


def _example_boxes(contents: ReportContents, objects: PlacedLabels, image: Image) -> list[tuple[int, Box]]:
    table, whole = contents.table, objects.box & image.box
    depth = next(name for name in table.rows if name.startswith("centroid"))
    order = table.rows.sort_values(["sample", depth]).index
    places: list[tuple[int, Box]] = []
    for row in order[(2 * np.arange(_EXAMPLES) + 1) * len(order) // (2 * _EXAMPLES)] if len(order) else ():
        voxel = table.voxel(row, "centroid").round().tolist()
        centre = objects.to_image(Box.of_voxel(voxel)).start
        box = Box.around(centre, with_z((_SIDE, _SIDE), len(centre), z=1)).moved_into(whole) & whole
        sample = int(table.rows["sample"].iat[row])
        if not any(sample == other and 2 * (box & shown).size > box.size for other, shown in places):
            places.append((sample, box))
    return places


def with_outlines(rgb: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """A copy of `rgb` (y, x, 3), with the outlines of the objects `ids` (y, x) drawn one pixel wide."""
    outlined, around = rgb.copy(), np.pad(ids, 1, "edge")
    beside = np.array([around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]])
    outlined[(beside < ids).any(0)] = _OUTLINE
    return outlined


def stretched(channels: np.ndarray) -> np.ndarray:
    """`channels` (c, y, x), each scaled to 0-1 by its own percentiles."""
    values = np.nan_to_num(channels.astype(float), posinf=0, neginf=0)
    low, high = np.percentile(values, [0.5, 99.8], axis=(1, 2), keepdims=True)
    return ((values - low) / np.where(high > low, high - low, 1)).clip(0, 1)


def _grey(channels: np.ndarray) -> np.ndarray:
    """Uint8 (y, x, 3): the mean of the `channels`, each of which is stretched."""
    grey = stretched(channels).mean(0)
    return np.repeat((255 * grey).astype(np.uint8)[..., None], 3, axis=-1)


def _describe(image: Image, sample: int, box: Box) -> str:
    size = format_shape(float(f"{n:.3g}") for n in np.multiply(box.shape, image.voxel_size if image.unit else 1)[-2:])
    unit = UNIT_SYMBOLS.get(image.unit or "", "pixels")
    picture = f"picture {sample}, " if image.samples > 1 else ""
    plane = f"plane {box.start[0]}, " if len(box.shape) == 3 else ""
    return f"{size} {unit}, {picture}{plane}from y {box.start[-2]}, x {box.start[-1]}"


def _picture(rgb: np.ndarray, caption: str) -> Element:
    return figure(inline_image(rgb, caption), caption)


def inline_image(rgb: np.ndarray, description: str, *, is_lossy: bool = False) -> Element:
    """An image that lies within the page, as PNG or as JPEG."""
    file = io.BytesIO()
    kind, options = ("jpeg", {"quality": 90, "subsampling": 0}) if is_lossy else ("png", {})
    Pillow.fromarray(rgb).save(file, kind, **options)
    return tag("img", src=f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}", alt=description)
