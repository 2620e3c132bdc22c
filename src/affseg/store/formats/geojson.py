"""GeoJSON as QuPath exports and imports it, in the pixels of the image."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from affseg.errors import InputError
from affseg.store.formats.outlines import EVERY, Grid, Outline, OutlineSet
from affseg.store.formats.tree import Key

#: The path within a file of QuPath's cells that stands for their nuclei.
NUCLEI = ("nuclei",)
#: The member of our own FeatureCollection that holds its `Grid`.
_GRID = "affseg"
#: By their names in QuPath 0.2 and in later versions.
_DETECTIONS = {"PathDetectionObject", "PathCellObject", "detection", "cell"}
_NO_OBJECTS = dict.fromkeys(("PathTileObject", "tile"), "tile")
_NO_OBJECTS |= dict.fromkeys(("TMACoreObject", "tma_core", "tmaCore"), "TMA core")
_NO_AREAS = {"Point": "point", "MultiPoint": "point selection", "LineString": "line", "MultiLineString": "line"}
_TYPES = {"FeatureCollection", "Feature", "GeometryCollection", "Polygon", "MultiPolygon", *_NO_AREAS}


def read_geojson(name: str, content: bytes | bytearray) -> dict[Key, OutlineSet]:
    """The outlines in the file `name` under the empty key, and under `NUCLEI` the nuclei of any cells."""
    document = json.loads(content)
    outlines, nuclei, is_detection, left_out = [], [], [], Counter[str]()
    for feature in _features(document, name):
        properties, geometry = feature.get("properties") or {}, feature.get("geometry")
        kinds = {str(feature.get("id")), *(str(properties.get(key)) for key in ("objectType", "object_type", "type"))}
        title = str(properties.get("name") or "")
        if kind := next((_NO_OBJECTS[kind] for kind in kinds if kind in _NO_OBJECTS), None):
            left_out[kind] += 1
        elif _class_name(properties).endswith("*"):
            left_out["ignored region"] += 1
        elif geometry and (outline := _outline(geometry, title)):
            outlines.append(outline)
            is_detection.append(bool(kinds & _DETECTIONS))
            if feature.get("nucleusGeometry") and (nucleus := _outline(feature["nucleusGeometry"], title)):
                nuclei.append(nucleus)
        elif geometry:
            left_out[_NO_AREAS.get(geometry["type"], "line")] += 1
    if regions := _regions(outlines, np.array(is_detection, bool)):
        left_out["enclosing annotation"] = len(regions)
    objects = [outline for number, outline in enumerate(outlines) if number not in regions]
    grid = Grid.model_validate(document[_GRID]) if isinstance(document, dict) and _GRID in document else None
    sets: dict[Key, OutlineSet] = {(): OutlineSet(name, objects, grid, left_out)}
    if nuclei:
        sets[NUCLEI] = OutlineSet(str(Path(name, *NUCLEI)), nuclei, grid)
    return sets


def write_geojson(path: Path, outlines: Iterable[Outline], grid: Grid) -> None:
    """A feature at a time, so that a whole slide need not be held as text."""
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type":"FeatureCollection","{_GRID}":{grid.model_dump_json(exclude_none=True)},"features":[')
        for number, outline in enumerate(outlines):
            file.write(",\n" if number else "\n")
            file.write(json.dumps(_as_feature(outline), separators=(",", ":")))
        file.write("\n]}\n")


def _as_feature(outline: Outline) -> dict[str, Any]:
    polygons = [[np.vstack([ring, ring[:1]]).tolist() for ring in rings] for rings in outline.polygons]
    geometry: dict[str, Any] = {"type": "MultiPolygon", "coordinates": polygons}
    if len(polygons) == 1:
        geometry = {"type": "Polygon", "coordinates": polygons[0]}
    if (outline.z, outline.t) != (EVERY, EVERY):
        geometry["plane"] = {"c": -1, "z": max(outline.z, 0), "t": max(outline.t, 0)}
    return {"type": "Feature", "geometry": geometry, "properties": {"objectType": "detection", "name": outline.name}}


def _features(node: Any, name: str) -> Iterator[dict[str, Any]]:
    """The features of a collection, a list, one feature with its children, or a bare geometry."""
    if isinstance(node, list):
        for item in node:
            yield from _features(item, name)
    elif not isinstance(node, dict) or node.get("type") not in _TYPES:
        raise InputError(f"{name} is JSON, but not GeoJSON. In QuPath, choose File > Export objects as GeoJSON.")
    elif node["type"] == "FeatureCollection":
        yield from _features(node["features"], name)
    elif node["type"] == "Feature":
        yield node
        for holder in (node, node.get("properties") or {}):
            yield from _features(holder.get("childObjects") or [], name)
    else:
        yield {"geometry": node}


def _class_name(properties: dict[str, Any]) -> str:
    classification = properties.get("classification") or ""
    return str(classification.get("name", "") if isinstance(classification, dict) else classification)


def _outline(geometry: dict[str, Any], name: str) -> Outline | None:
    """None for a geometry without an area. QuPath leaves the first plane unstated."""
    polygons = ([np.array(ring, float)[:, :2] for ring in rings if len(ring) > 2] for rings in _polygons(geometry))
    areas, plane = list(filter(None, polygons)), geometry.get("plane") or {}
    return Outline(areas, name, *(max(int(plane.get(axis, 0)), EVERY) for axis in "zt")) if areas else None


def _polygons(geometry: dict[str, Any]) -> list[Any]:
    if geometry["type"] == "GeometryCollection":
        return [polygon for part in geometry["geometries"] for polygon in _polygons(part)]
    return {"Polygon": [geometry["coordinates"]], "MultiPolygon": geometry["coordinates"]}.get(geometry["type"], [])


def _regions(outlines: list[Outline], is_detection: np.ndarray) -> set[int]:
    """The numbers of the annotations that hold detections, and so mark where QuPath was to look."""
    if is_detection.all() or not is_detection.any():
        return set()
    areas, planes = np.array([each.area for each in outlines]), np.array([(each.z, each.t) for each in outlines])
    annotations, detections = np.flatnonzero(~is_detection), np.flatnonzero(is_detection)
    outer, inner = shapely.STRtree(shapely.point_on_surface(areas[detections])).query(areas[annotations], "contains")
    outer, inner = annotations[outer], detections[inner]
    return set(outer[(planes[outer] == planes[inner]).all(1)].tolist())
