"""What a model carries of its training data: contrast, appearance and the objects' size."""

from affseg.annotation.diameter import DiameterGauge
from affseg.annotation.survey import Survey
from affseg.inference.domain_shift import measure_pictures
from affseg.network.model import ModelInfo


class TrainingTraits:
    """The contrast stays as it is at the start of a run, since cached blocks are scaled by it."""

    def __init__(self, survey: Survey, percentiles: tuple[float, float]) -> None:
        self._survey, self._gauge = survey, DiameterGauge(survey)
        # Empty fields say nothing about the contrast of objects.
        with_objects = sorted({key[:2] for key, block in survey.blocks.items() if len(block.ids)})
        pictures = [(survey.pairs[number].raw, sample) for number, sample in with_objects]
        self.contrast, self._appearance = measure_pictures(pictures, percentiles)

    def added_to(self, info: ModelInfo) -> ModelInfo:
        """`info` with the traits, and with the size of the objects that are labelled by now."""
        traits: dict[str, object] = {"contrast": self.contrast, "appearance": self._appearance}
        if self._survey.has_objects:
            traits["diameter"] = self._gauge.diameter()
            traits["settings"] = info.settings.model_copy(update={"typical": self._survey.facts().typical})
        return info.model_copy(update=traits)
