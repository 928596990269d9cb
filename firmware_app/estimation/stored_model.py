"""Base classes of the models that are stored in calibration.json, head/*.json and run logs."""

from pydantic import BaseModel, ConfigDict

# The JSON key of each field whose name differs from it. The keys are a released format.
_JSON_KEYS = {
    "delay_std_s": "delay_spread_s",
    "explained_variance": "explained",
    "feedback_fits": "reports",
    "is_confirmed": "proven",
    "keyframes": "views",
    "lookup_table": "marks",
    "orientation_deg": "aim_deg",
    "relative_speed_std": "speed_spread",
    "submap": "group",
    "uncertainties_deg": "spreads_deg",
    "zero_elevation_deg": "level_deg",
}


class StoredModel(BaseModel):
    """A model with finite numbers only, serialized under its released JSON keys."""

    model_config = ConfigDict(
        allow_inf_nan=False,
        alias_generator=lambda name: _JSON_KEYS.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )


class FrozenModel(StoredModel):
    """An immutable `StoredModel`."""

    model_config = ConfigDict(frozen=True)
