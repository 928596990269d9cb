"""The base class of settings sections, and the field types that they share."""

import contextlib
import re
import unicodedata
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from firmware_app.errors import FollowcamError, suggest_names

# Zero-width joiners (Persian, Sinhala), middle dots (Catalan, Japanese), tsheg and geresh.
_WORD_INTERNAL_CHARACTERS = "\u200c\u200d\u00b7\u30fb\u0f0b\u05f3"
_DOT_AS_THOUSANDS = re.compile(r"(?<![\d.])0*([1-9]\d{0,2})\.(\d{3})(?![\de])")


def _to_lowercase(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def normalize_key(key: str) -> str:
    """The canonical form of a settings key, or of a preset's or zone's name. It is idempotent."""
    key = unicodedata.normalize("NFC", key.lower())
    return "".join("_" if c == "-" or unicodedata.category(c) == "Zs" else c for c in key)


def _validate_name(name: str) -> str:
    """Validate the normalized name, since that is the form that is stored and read back."""
    key = normalize_key(name)
    base = "".join(
        c for c in key if unicodedata.category(c)[0] != "M" and c not in _WORD_INTERNAL_CHARACTERS
    )
    if not (re.match(r"\w", name) and re.fullmatch(r"\w{1,40}", base) and len(key) <= 160):
        raise ValueError("Use up to 40 letters, digits, spaces, dashes and underscores")
    return key


def _validate_limits(limits: tuple[float, float]) -> tuple[float, float]:
    if not -720 <= limits[0] <= limits[1] <= 720:
        raise ValueError("Give the lower limit first, within 720 degrees, as in [-90, 90]")
    return limits


def _parse_hex(value: Any) -> Any:
    is_hex = isinstance(value, str) and re.fullmatch(r"0x[0-9a-f]+", value.strip().lower())
    return int(value, 16) if is_hex else value


def validate_safe_name(name: str) -> str:
    """Validate a name that becomes part of a path, an MQTT topic or a systemd unit."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII):
        raise ValueError("Use only letters, digits, dots, dashes and underscores")
    return name


SafeName = Annotated[str, AfterValidator(validate_safe_name)]
CaseInsensitive = BeforeValidator(_to_lowercase)
CommaSeparated = BeforeValidator(_split_commas)  # `a, b` means [a, b]
LowercaseStr = Annotated[str, CaseInsensitive]
NormalizedKey = Annotated[str, AfterValidator(_validate_name)]
I2cAddress = Annotated[int, BeforeValidator(_parse_hex), Field(ge=0x08, le=0x77)]
AngleLimits = Annotated[tuple[float, float], CommaSeparated, AfterValidator(_validate_limits)]


class Section(BaseModel):
    """An immutable settings section that rejects unknown keys and ambiguous numbers."""

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        valid_keys = get_field_names(cls)
        for key in values:
            if key not in valid_keys:
                context = {"key": str(key), "advice": suggest_names(str(key), valid_keys)}
                raise PydanticCustomError(
                    "unknown_key", "there is no such setting. {advice}", context
                )
        return values

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_ambiguous_numbers(
        cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        """Reject the text 2.000 where both 2 and 2000 are valid. Angles are exempt."""
        result = validate(value)
        numbers = result if isinstance(result, tuple) else (result,)
        if "_deg" in str(info.field_name) or not all(isinstance(n, int | float) for n in numbers):
            return result
        items = value if isinstance(value, list) else [value]
        text = ",".join(item for item in items if isinstance(item, str))
        if match := _DOT_AS_THOUSANDS.search(text):
            with contextlib.suppress(ValidationError):
                validate(_DOT_AS_THOUSANDS.sub(r"\1\2", text))
                decimal = f"{match[0]}0" if match[0][-1] != "0" else f"{float(match[0]):g}"
                raise ValueError(
                    "The dot may be a thousands separator or a decimal point. "
                    f"Write {match[1]}{match[2]} or {decimal}"
                )
        return result


def get_field_names(model: type[Section]) -> dict[str, str]:
    """Map each settings key of `model` to its attribute name."""
    return {field.alias or name: name for name, field in model.model_fields.items()}


SectionT = TypeVar("SectionT", bound=Section)


def validate_section(model: type[SectionT], values: object) -> SectionT:
    """Validate `values` that come from no file. The error message quotes none of them."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or first_error.get("ctx", {}).get("key")
        cause = first_error["msg"].removeprefix("Value error, ")
        raise FollowcamError(f"{location}: {cause}" if location else cause) from None
