"""Seeded synthetic tissue, for the samples and the tests."""

from affseg.simulation.epithelium import epithelium
from affseg.simulation.imaging import Specimen
from affseg.simulation.nuclei import nuclei
from affseg.simulation.spots import SpotSpecimen, spots

SAMPLES = {"epithelium": epithelium, "nuclei": nuclei}

__all__ = ["SAMPLES", "Specimen", "SpotSpecimen", "epithelium", "nuclei", "spots"]
