import numpy as np
import pytest

from affseg.annotation.label_kinds import warn_if_intensities
from affseg.progress import Monitor
from affseg.store.opening import as_labels

from helpers import cells, nuclei


@pytest.mark.parametrize("specimen", [cells, nuclei])
def test_an_image_is_noticed_in_the_place_of_labels_and_labels_are_not(specimen):
    made, told = specimen(), []
    warn_if_intensities(as_labels(made.labels), Monitor(told.append))
    assert told == []
    warn_if_intensities(as_labels(made.raw.astype(np.uint16)), Monitor(told.append))
    assert "changed places" in told[0].text
