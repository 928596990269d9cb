"""User-facing errors, and suggestions for mistyped names."""

import difflib
from collections.abc import Iterable


class FollowcamError(ValueError):
    """Bad input or a missing device. The message names the cause and the next step."""


class LoginError(FollowcamError):
    """The camera rejected the credentials. Repeated attempts can lock the account."""

    @staticmethod
    def get_retry_delay_s(failure_count: int) -> float:
        """The exponential backoff after `failure_count` (at least 1) failed logins."""
        return (5.0, 20.0, 80.0, 300.0)[:failure_count][-1]


def _is_near_miss(invalid_name: str, name: str) -> bool:
    """Match what difflib misses: a word prefix, transposed letters or one substitution."""
    is_prefix = len(invalid_name) > 2 and f"_{invalid_name}" in f"_{name}"
    has_one_typo = (
        len(invalid_name) == len(name) > 2 and sum(map(str.__ne__, invalid_name, name)) == 1
    )
    return is_prefix or has_one_typo or sorted(invalid_name) == sorted(name)


def suggest_names(invalid_name: str, valid_names: Iterable[str]) -> str:
    """A sentence that lists the closest of `valid_names`, or all of them if none is close."""
    names = sorted(valid_names)
    invalid_name = invalid_name.lower()
    matches = difflib.get_close_matches(invalid_name, names, n=3, cutoff=0.75) or [
        name for name in names if _is_near_miss(invalid_name, name)
    ]
    if matches:
        return f"Did you mean {' or '.join(matches[:3])}?"
    return f"Choose from: {', '.join(names)}."
