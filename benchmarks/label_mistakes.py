"""Whether the places of highest loss find mistakes that were made on purpose in the labels of simulated samples.

    python benchmarks/label_mistakes.py [--steps 300] [--seeds 3]

Three objects of each sample are spoilt: one is left out, one is merged with a neighbour, and one is cut in two.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from training.mistakes import mistakes_among, with_mistakes

import affseg
from affseg import simulation
from affseg.annotation.voxel_classes import ClassLabels
from affseg.inference.own_model import OwnModel
from affseg.pipelines.inspection import find_high_losses
from affseg.pipelines.project import open_pair
from affseg.progress import NO_MONITOR
from affseg.store.project import Project

SAMPLES = {"epithelium": simulation.epithelium, "nuclei": simulation.nuclei}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--samples", nargs="+", choices=SAMPLES, default=list(SAMPLES))
    options = parser.parse_args()
    for name in options.samples:
        for seed in range(options.seeds):
            specimen = SAMPLES[name](seed=seed)
            labels, mistakes = with_mistakes(specimen.labels, seed)
            raw = affseg.open_image(specimen.raw, axes="zyx"[-labels.ndim :], voxel_size=specimen.frame.voxel_size)
            with tempfile.TemporaryDirectory() as folder:
                model = affseg.train(folder, raw, labels, steps=options.steps, device="cpu")
                project = Project(Path(folder))
                pairs = [open_pair(project, record) for record in project.manifest.training]
                found = find_high_losses(OwnModel(model), pairs, ClassLabels(project), NO_MONITOR)
            hits = mistakes_among([place.voxel for place in found.places[:5]], mistakes)
            losses = " ".join(f"{place.loss:.2f}" for place in found.places)
            print(
                f"{name}, seed {seed}: {len(hits)} of 3 among the first five ({', '.join(hits)}); {losses}", flush=True
            )


if __name__ == "__main__":
    main()
