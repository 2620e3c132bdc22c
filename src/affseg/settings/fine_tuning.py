"""Settings for fine-tuning: the shape of the initial network, and for similar objects a lower learning rate."""

from affseg.settings.choices import Choices
from affseg.settings.defaults import FEW_OBJECTS, DataFacts, choose_settings
from affseg.settings.schema import Settings

_LEVELS = {"network.depth", "network.pooling", "network.kernels"}
#: At the usual rate, a few objects make a network forget the many that it knew.
_GENTLE_RATE = 0.001


def with_shape_of(source: Settings, facts: DataFacts, choices: Choices) -> Choices:
    """The user's `choices`, and where they leave it open the shape of the `source`'s network.

    That holds within planes. How a network looks across them depends on their thickness, and so follows the data.
    """
    old = source.network
    sizes = {"network.width": old.width, "network.growth": old.growth}
    keeps_levels = not _LEVELS & choices.keys()
    if keeps_levels:
        sizes["network.depth"] = old.depth
    patchless = {key: value for key, value in choices.items() if key != "training.patch"}
    own = choose_settings(facts, sizes | patchless).network
    shape: Choices = {"network.stem": own.stem[:-2] + old.stem[-2:]}
    for name in ("pooling", "kernels") if keeps_levels else ():
        levels = zip(getattr(own, name), getattr(old, name), strict=True)
        shape[f"network.{name}"] = tuple(ours[:-2] + theirs[-2:] for ours, theirs in levels)
    return sizes | shape | choices


def fine_tuning_choices(source: Settings, own: Settings, facts: DataFacts) -> Choices:
    """The changes to a network's `own` settings, if its `source` has learned labelled objects of the same kind.

    Not the watershed: it was tuned to the source's weights, and suits fine-tuned ones worse than an untuned one does.
    """
    is_alike = (source.ndim, source.data.objects_fill) == (own.ndim, own.data.objects_fill)
    return {"training.learning_rate": _GENTLE_RATE} if is_alike and facts.objects < FEW_OBJECTS else {}
