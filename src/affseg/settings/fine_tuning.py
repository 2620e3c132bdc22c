"""Settings for fine-tuning: the shape of the initial network, its learning rate, and when to use the general model."""

from affseg.settings.choices import Choices, value_of
from affseg.settings.defaults import DISTORTIONS, FEW_OBJECTS, STRONGER, DataFacts, choose_settings, network_ndim
from affseg.settings.schema import NetworkSettings, Settings

_LEVELS = {"network.depth", "network.pooling", "network.kernels"}
#: At the usual rate, a few objects make a network forget the many that it knew.
_GENTLE_RATE = 0.001
#: In pixels. Other objects need another first pooling than the general model's.
_GENERAL_DIAMETERS = (8, 100)
#: The learning rates from the general model, for few objects and for many.
_GENERAL_RATE_FEW, _GENERAL_RATE_MANY = 0.002, 0.006
_GENERAL_CONTACT_WEIGHT = 8.0
#: The shape of the general model.
GENERAL_NETWORK = NetworkSettings(width=24, growth=1.6, depth=4, pooling=((2, 2),) * 3, kernels=((3, 3),) * 4)


def suits_general(facts: DataFacts, choices: Choices) -> bool:
    """Whether a new network starts from the general model, unless the user names another start."""
    if any(key.startswith("network.") for key in choices):
        return False
    smallest, largest = _GENERAL_DIAMETERS
    if not smallest <= facts.diameter < largest:
        return False
    if network_ndim(facts, choices) == 3:
        # On thick sections, a network from scratch makes many more steps, and soon overtakes it.
        return not choices.get("data.thick_planes", facts.plane_spacing > 3)
    # From many complete labels on a background, a smaller 2D network learns as much in the same time.
    return facts.sparse or facts.objects < FEW_OBJECTS or choices.get("data.objects_fill", facts.objects_fill)


def general_choices(facts: DataFacts, choices: Choices) -> Choices:
    """The user's `choices`, and where they leave it open what suits a network that starts from the general model."""
    rate = _GENERAL_RATE_FEW if facts.objects < FEW_OBJECTS else _GENERAL_RATE_MANY
    derived: Choices = {"training.learning_rate": rate}
    # It learns a few objects by heart at once unless they are distorted, but forgets if they are distorted strongly.
    derived |= {f"augment.{name}": True for name in DISTORTIONS}
    derived |= {key: value_of(Settings(), key) for key in STRONGER}
    if facts.sparse and not choices.get("data.objects_fill", facts.objects_fill):
        derived["targets.contact_weight"] = _GENERAL_CONTACT_WEIGHT
    return derived | with_shape_of(Settings(network=GENERAL_NETWORK), facts, choices)


def counting_choices(choices: Choices, *, from_general: bool) -> Choices:
    """The user's `choices`, and where they leave it open what suits a network that learns from dots alone."""
    # These are faults of serial sections, and would move or erase a spot that its dot still stands for.
    derived: Choices = {"augment.slipped_planes": False, "augment.missing_planes": False}
    # A few dotted pictures seldom show all the sizes and brightnesses that there are.
    derived |= {"augment.zoom_strength": 0.5, "augment.contrast_strength": 0.5, "augment.warped_share": 0.75}
    if from_general:
        # The density is new to it, and at the gentle rate its peaks take several times as long to rise.
        derived["training.learning_rate"] = _GENERAL_RATE_MANY
    return derived | choices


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
