"""Reads the YAML settings file, and reports errors by line and key."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from yaml.reader import ReaderError

from firmware_app.config.section import Section, SectionT, get_field_names
from firmware_app.config.syntax import (
    NUMBER_ADVICE,
    QUOTING_ADVICE,
    ConfigProblem,
    KeyPath,
    YamlDocument,
    find_problems,
    is_secret,
)
from firmware_app.errors import FollowcamError, suggest_names

MAX_CONFIG_BYTES = 64 << 10
_MAX_MESSAGES = 10
_ADVICE_BY_ERROR_TYPE = {
    "float_parsing": NUMBER_ADVICE,
    "int_parsing": "Write a whole number with no unit or thousands separator, as in 9600",
    "bool_parsing": "Write true or false",
    "string_type": f"Expected text. Check the indentation below it. {QUOTING_ADVICE}",
    "model_type": "expected `key: value` settings under it, with a space after each colon",
    "missing": "a value is missing. Add it",
}


class ConfigFile:
    """A parsed settings file. `values` holds its unvalidated contents."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with path.open("rb") as file:
                content = file.read(MAX_CONFIG_BYTES + 1)
        except OSError as error:
            raise FollowcamError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        if len(content) > MAX_CONFIG_BYTES:
            raise FollowcamError(f"{path} is over the limit of 64 kB. Check the path.")
        try:
            self._document = YamlDocument(content)
        except yaml.MarkedYAMLError as error:
            raise FollowcamError(f"{path} {_describe_syntax_error(error)}") from None
        except (ReaderError, RecursionError, ValueError, OverflowError):
            raise FollowcamError(f"{path} is not YAML text. Save it as UTF-8.") from None
        self.text = self._document.text.removeprefix("\ufeff")
        self.values = self._document.values
        if not isinstance(self.values, dict):
            raise FollowcamError(f"{path} line 1: expected sections such as `camera:`.")

    def check_syntax(self, values: Any) -> None:
        """Raise FollowcamError if `values` contains a `ConfigProblem`."""
        self._raise_problems(find_problems(values))

    def read(self, model: type[SectionT], *section: str) -> SectionT:
        """Validate the whole file, or only the named `section`, as `model`."""
        values = self.values[section[0]] if section else self.values
        self.check_syntax(values)
        try:
            settings = model.model_validate(values, context=self._path.absolute().parent)
        except ValidationError as error:
            problems = [self._convert_error(section, details) for details in error.errors()]
        else:
            problems = [] if section else list(self._check_null_keys(settings))
        self._raise_problems(problems)
        return settings

    def _check_null_keys(self, settings: Section) -> Iterator[ConfigProblem]:
        """A key with no value means None, so it must be valid and have no other default."""
        for keys in self._document.null_keys:
            parent: Any = settings
            for key in keys[:-1]:
                parent = getattr(parent, key) if isinstance(parent, Section) else parent[key]
            cause = "it has no value. Give one, or delete it"
            if isinstance(parent, Section):
                names = get_field_names(type(parent))
                if keys[-1] not in names:
                    cause = f"there is no such setting. {suggest_names(keys[-1], names)}"
                else:
                    value = getattr(parent, names[keys[-1]])
                    if isinstance(value, Section | dict) or value in (None, (), ""):
                        continue
            yield self._create_problem(keys, cause)

    def _convert_error(self, section: KeyPath, error: Any) -> ConfigProblem:
        keys, kind, value = (*section, *error["loc"]), error["type"], error["input"]
        cause = _ADVICE_BY_ERROR_TYPE.get(kind, error["msg"].removeprefix("Value error, "))
        if kind == "too_long" and isinstance(value, list):
            cause = f"{cause}. A comma separates items, so write 1.5 and 1280, not 1,5 and 1,280"
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = f"[{', '.join(value)}]"
        if kind == "unknown_key":
            keys = (*keys, error["ctx"]["key"])
        elif kind != "model_type" and isinstance(value, str) and not is_secret(keys, value):
            cause = f"{value!r} is invalid. {cause}"
        return self._create_problem(keys, cause)

    def _create_problem(self, keys: KeyPath, cause: str) -> ConfigProblem:
        lines = self._document.lines
        line = next((lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in lines), 1)
        return ConfigProblem(keys, line, cause)

    def _raise_problems(self, problems: Iterable[ConfigProblem]) -> None:
        messages = []
        for keys, line, cause in problems:
            # What is nested under a secret key is part of the secret.
            names = [
                k for i, k in enumerate(keys) if isinstance(k, str) and not is_secret(keys[:i], "")
            ]
            name = ".".join(names) or "settings"
            messages.append(
                f"{self._path} line {line}: {name}: {cause}{'' if cause[-1] in '.?' else '.'}"
            )
        if messages:
            raise FollowcamError("\n".join(messages[:_MAX_MESSAGES]))


def _describe_syntax_error(error: yaml.MarkedYAMLError) -> str:
    """Describe `error` without PyYAML's own message, which may quote part of a password."""
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if "character '\\t'" in str(error.problem):
        return f"line {line}: it has a tab. Use spaces, not tabs."
    if "single document" in str(error.context):
        return f"line {line}: --- begins a second document. Delete it."
    # An unfinished value or key is noticed only on a later line.
    is_unfinished = re.search("quoted|flow|simple key", str(error.context))
    first_line = error.context_mark.line + 1 if error.context_mark and is_unfinished else line
    location = f"line {line}" if first_line == line else f"line {first_line} to {line}"
    return (
        f"{location}: invalid YAML. Check the indentation, brackets and quotes there and on the "
        "line before, and put an ordinary space after each colon. Put a value that has "
        "punctuation, such as a password or a URL, in single quotes."
    )
