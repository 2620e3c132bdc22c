"""`affseg evaluate`."""

import dataclasses
import json
import math
from argparse import Namespace

from affseg.annotation.evaluation import Evaluation, compare
from affseg.cli.console import Console
from affseg.geometry import UNIT_SYMBOLS
from affseg.pipelines.messages import describe_scores
from affseg.progress import Monitor


def run(options: Namespace) -> None:
    with Console() as console:
        scores = compare(options.segmentation, options.truth, Monitor(console))
    if options.json:
        summaries = {name: getattr(scores, name) for name in ("objects", "ap50", "mean_ap", "voi")}
        fields = dataclasses.asdict(scores)
        del fields["unit"]
        if math.isnan(scores.surface_distance):
            fields["surface_distance"] = None  # JSON has no NaN.
        print(json.dumps(fields | summaries))
        return
    print(f"Objects             {describe_scores(scores)}")
    print("IoU                ", *(f"{threshold:5.2f}" for threshold in scores.ap), " mean")
    print("AP                 ", *(f"{ap:5.3f}" for ap in (*scores.ap.values(), scores.mean_ap)))
    print(f"VOI                 {scores.voi:.3f} (split {scores.voi_split:.3f}, merge {scores.voi_merge:.3f})")
    print(f"Adapted Rand error  {scores.rand_error:.3f}")
    print(f"Surface distance    {_describe_distance(scores)}")


def _describe_distance(scores: Evaluation) -> str:
    if math.isnan(scores.surface_distance):
        return "not measured" if scores.found else "not measured, since no object was found"
    unit = UNIT_SYMBOLS[scores.unit] if scores.unit else "(pixels, or the unit of the voxel size)"
    return f"{scores.surface_distance:.4g} {unit}"
