import pytest

from firmware_app.detection.labels import resolve_labels
from firmware_app.errors import FollowcamError


@pytest.mark.parametrize(
    ("name", "expected"), [("People", "person"), ("puppies", "dog"), ("pets", "cat or dog")]
)
def test_a_related_word_suggests_its_class(name, expected):
    with pytest.raises(FollowcamError, match=rf"Did you mean {expected}\?"):
        resolve_labels([name], ["apple", "cat", "dog", "person"])
