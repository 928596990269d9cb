"""Maps class names as users spell them to a model's labels."""

import re
from collections.abc import Iterable, Sequence

from firmware_app.errors import FollowcamError, suggest_names

# COCO's spelling, then Darknet's.
_SYNONYMS = {
    "motorcycle": "motorbike",
    "airplane": "aeroplane",
    "couch": "sofa",
    "tv": "tvmonitor",
    "hairdryer": "hairdrier",
}
# Only suggested, not accepted, since the class is broader or narrower than the word.
_RELATED_NAMES = {
    "person": "people human humans man men woman women child children kid kids face speaker",
    "cat": "kitten kittens kitty pet pets",
    "dog": "puppy puppies pet pets",
    "bicycle": "bike bikes",
    "car": "vehicle vehicles automobile",
    "mouse": "mice",
}


def _normalize_label(name: str) -> str:
    compact = re.sub(r"[\s_-]", "", name.casefold())
    return _SYNONYMS.get(compact, compact)


def resolve_labels(names: Iterable[str], labels: Sequence[str]) -> tuple[str, ...]:
    """Return the label for each of `names`, ignoring case and separators, or raise an error."""
    by_key = {_normalize_label(label): label for label in labels}
    resolved = []
    for name in names:
        if _normalize_label(name) not in by_key:
            related = " or ".join(
                label
                for key, label in by_key.items()
                if _normalize_label(name) in _RELATED_NAMES.get(key, "").split()
            )
            hint = f"Did you mean {related}?" if related else suggest_names(name, labels)
            raise FollowcamError(f"The detector has no class {name!r}. {hint}")
        resolved.append(name if name in labels else by_key[_normalize_label(name)])
    return tuple(resolved)
