"""Classifies an animal by a vote over its detections, since the detector confuses species."""

from collections import Counter

# The weight of a vote. At low resolution, the detector often labels a cat as a dog, and
# seldom a dog as a cat.
_VOTE_WEIGHTS = {"cat": 2.0, "dog": 1.0, "bird": 1.0, "person": 1.0}
_UNLIKELY_WEIGHT = 0.25  # of any other class, unless it is requested
_MIN_CONTESTED_MARGIN = 100  # one certain detection
# It also labels a small or blurred dog as one of these. Many such votes do mean a large animal.
_LARGE_ANIMAL_LABELS = frozenset({"horse", "sheep", "cow", "bear"})
_MAX_CONFUSED_VOTES = 100
ANIMAL_LABELS = _LARGE_ANIMAL_LABELS | {"cat", "dog", "bird"}


def _weigh_votes(votes: Counter[str], requested: tuple[str, ...]) -> dict[str, float]:
    weights = {
        label: count * _VOTE_WEIGHTS.get(label, 1.0 if label in requested else _UNLIKELY_WEIGHT)
        for label, count in votes.items()
    }
    confused_count = sum(votes[label] for label in _LARGE_ANIMAL_LABELS.difference(requested))
    if confused_count and {"cat", "dog"} <= {*requested}:  # a request for any pet
        weights["dog"] = votes["dog"] + min(confused_count, _MAX_CONFUSED_VOTES)
    return weights


def vote_species(votes: Counter[str], requested: tuple[str, ...]) -> str | None:
    """The most probable class of an object that is known to be an animal."""
    weights = _weigh_votes(votes, requested)
    return max(
        (each for each in weights if each in ANIMAL_LABELS), key=weights.__getitem__, default=None
    )


def is_requested_animal(votes: Counter[str], requested: tuple[str, ...]) -> bool:
    """Whether `votes` favour a `requested` animal, by a margin that grows with the dissent."""
    weights = _weigh_votes(votes, requested)
    support = sum(weights.pop(label, 0) for label in ANIMAL_LABELS.intersection(requested))
    dissent = max(weights.values(), default=0)
    return support - dissent > min(2 * dissent, _MIN_CONTESTED_MARGIN)


def is_candidate_label(label: str, requested: tuple[str, ...]) -> bool:
    """Whether a detection with `label` may be of a `requested` class."""
    return label in requested or (
        label in ANIMAL_LABELS and not ANIMAL_LABELS.isdisjoint(requested)
    )
