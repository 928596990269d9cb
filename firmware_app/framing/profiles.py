"""Named sets of default settings, each for one use case."""

from typing import Any

PROFILES: dict[str, dict[str, dict[str, Any]]] = {
    "presenter": {
        "target": {"class": "person", "look_every_s": 1.5},
        "framing": {"shot": "waist", "group": True, "tightness": 0.5},
        "loss": {"searches": 0, "hold_s": 2, "search_s": 0, "preset": "wide"},
    },
    "visitor": {
        "target": {
            "class": "cat, dog, bird",
            "moving_only": True,
            "return_s": 0,
            "look_every_s": 1.5,
        },
        "loss": {"searches": 0, "search_s": 0, "watch_exit_s": 0},
    },
    "robot": {
        "target": {"class": "person", "give_up_s": "never"},
        "framing": {"dead_zone": 0, "tightness": 1},
        "gimbal": {"moving_base": True},
    },
}


def apply_profile(values: dict[str, Any]) -> dict[str, Any]:
    """Merge the raw settings `values` over the defaults of their `profile`."""
    merged = dict(values)
    for name, defaults in PROFILES.get(str(values.get("profile")).strip().lower(), {}).items():
        section = values.get(name, None if name == "gimbal" else {})  # never adds a gimbal
        if isinstance(section, dict):
            merged[name] = defaults | section
    return merged
