"""One sentence of advice from the latest scores."""

from affseg.ops.metrics import Scores

#: Fewer objects than this tell a better model or setting from a worse one only by chance.
FEWEST_TO_COMPARE = 12
_FEWEST_TO_JUDGE = 5
_LEVEL_AFTER = 3

NOTHING_HELD_BACK = "No score: nothing is held back, because the held-back share is 0."
TOO_FEW = "No score yet. Paint about 20 objects, well spread: accepted ones are not scored."
ALL_LEARNED = "No score: all your objects are learned from. Judge by eye, or paint on further pictures or planes."


def advice(scores: Scores, stale: int, step: int) -> str:
    """`stale` counts the validations since the last that was an improvement."""
    if scores.objects < _FEWEST_TO_JUDGE:
        return "Too few labels to tell how good it is. Paint more objects, in new places."
    if not scores.found and (stale or step > 200):
        return f"It finds nothing. {_likely_reason(scores)}"
    if stale < _LEVEL_AFTER:
        return "Still improving."
    if not scores.missed and not scores.extra:
        return "It finds all held-back objects. Look over the image, and segment it."
    return "It has levelled off: label more, where it is wrong."


def _likely_reason(scores: Scores) -> str:
    if scores.merged > scores.objects / 2:
        return "Objects run together: label some that touch, each with its own id, and mark some background."
    if scores.split > scores.objects / 2:
        return "Objects fall into pieces: move the slider to 'merge more', or give the network more depth."
    return "Check that the labels lie on the objects, and that the right channel is chosen."
