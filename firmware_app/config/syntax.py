"""Converts YAML nodes to text values, and rejects syntax that users are likely to misread."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from firmware_app.config.section import normalize_key

KeyPath = tuple[Any, ...]

QUOTING_ADVICE = "Put the value in straight single quotes, as in 'value'"
NUMBER_ADVICE = "Write a number with no unit or thousands separator, as in 20000 or 1.5"
_COLON_ADVICE = "Write `key: value`, with a space after the colon"
_MAX_DEPTH = 4
_MAX_VALUES = 2000
_CREDENTIAL_KEYS = {"token", "password"}
_ADDRESS_KEYS = {"source", "port", "publish", "webhook"}  # a URL may contain a credential
_SECRET_TEXT = re.compile(r"@|//|pass|token", re.IGNORECASE)
_NUMBER_TEXT = re.compile(r"[-+]?\d[\d., _]*")
_VALID_KEY = re.compile(r"[^\s!&:=@][^:=@]*")
_HARMLESS_VALUE = re.compile(r"[-+]?[\d.]+|true|false|yes|no|on|off", re.IGNORECASE)
_TYPOGRAPHIC_QUOTES = tuple("\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb\u00b4")


class ConfigProblem(NamedTuple):
    """Replaces an invalid value, so that `followcam stop` can still read the rest of the file."""

    keys: KeyPath
    line: int
    cause: str


def is_secret(keys: KeyPath, text: str) -> bool:
    """Whether `text`, the value at `keys`, must be left out of messages."""
    if _CREDENTIAL_KEYS.intersection(keys) or _SECRET_TEXT.search(text):
        return True
    return bool(_ADDRESS_KEYS.intersection(keys)) and not _NUMBER_TEXT.fullmatch(text)


def find_problems(value: Any) -> Iterator[ConfigProblem]:
    """Yield every `ConfigProblem` nested in `value`."""
    if isinstance(value, ConfigProblem):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find_problems(item)


class YamlDocument:
    """A parsed file, with each key's line number.

    Scalars stay text until a setting gives their type, so `no` and `010` are not coerced.
    """

    def __init__(self, content: bytes) -> None:
        loader = yaml.SafeLoader(content)
        self.text = str(loader.buffer).removesuffix("\0")  # decoded, and indexed by the marks
        self._aliases = set(re.findall(r"[\s,\[]\*([\w-]+)", self.text))
        self.lines: dict[KeyPath, int] = {}
        self.null_keys: list[KeyPath] = []  # these are left out of `values`
        root = loader.get_single_node()
        self.values = (root and self._convert_node(root, ())) or {}

    def _get_source(self, first: yaml.Node, last: yaml.Node | None = None) -> str:
        return self.text[first.start_mark.pointer : (last or first).end_mark.pointer]

    def _convert_node(self, node: yaml.Node, keys: KeyPath) -> Any:
        line = node.start_mark.line + 1
        if len(keys) > _MAX_DEPTH or len(self.lines) > _MAX_VALUES:
            return ConfigProblem(keys[:1], line, "it is nested too deeply or has too many values")
        if cause := self._check_properties(node) or self._check_scalar(node, keys):
            source = self._get_source(node).partition("\n")[0]  # the next line may be a secret
            is_shown = isinstance(node, yaml.ScalarNode) and source and not is_secret(keys, source)
            return ConfigProblem(keys, line, _format_value_prefix(source, is_shown) + cause)
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, keys)
        if isinstance(node, yaml.SequenceNode):
            self.lines |= {
                (*keys, i): item.start_mark.line + 1 for i, item in enumerate(node.value)
            }
            return [self._convert_node(item, (*keys, i)) for i, item in enumerate(node.value)]
        return None if node.tag.endswith(":null") else node.value

    def _check_properties(self, node: yaml.Node) -> str | None:
        """Detect a tag, or an anchor with no alias: both indicate a value that needs quotes."""
        match = re.match(r"!|&([\w-]*)", self._get_source(node))
        if match and match[1] not in self._aliases:
            return f"YAML drops a first word that begins with ! or &. {QUOTING_ADVICE}"
        return None

    def _check_scalar(self, node: yaml.Node, keys: KeyPath) -> str | None:
        """Return an error message if YAML probably changed the intended value."""
        if not isinstance(node, yaml.ScalarNode):
            return None
        is_credential = bool(_CREDENTIAL_KEYS.intersection(keys))
        comment = (
            r"[ \t,}]+#\S" if is_credential else r"[ \t]+#\S*@" if "://" in node.value else None
        )
        if not node.style and comment and re.match(comment, self.text[node.end_mark.pointer :]):
            return f"A # after a space begins a comment. {QUOTING_ADVICE}, or put a space after #"
        if not node.style and node.value.startswith(_TYPOGRAPHIC_QUOTES):
            return f"It begins with a typographic quote. {QUOTING_ADVICE}"
        if node.style == '"' and "\\" in self._get_source(node) and not node.value.isprintable():
            return f"A backslash in double quotes begins an escape sequence. {QUOTING_ADVICE}"
        if node.style in ("|", ">"):
            return None if node.value else f"| and > begin a block of lines. {QUOTING_ADVICE}"
        is_pipeline = keys[-1:] == ("source",) and " ! " in node.value
        if node.end_mark.line > node.start_mark.line and keys and not is_pipeline:
            return (
                f"The value continues to line {node.end_mark.line + 1}. Check the indentation and "
                "quotes, and put a space after each colon"
            )
        if keys[-1:] == ("password",) and node.value != node.value.strip():
            return "A password cannot begin or end with a space. Remove it, or change the password"
        if keys == ("mqtt",) and not node.value:
            return "It is empty. Write `mqtt: {}` to use the defaults, or delete the line"
        return None

    def _convert_mapping(self, node: yaml.MappingNode, keys: KeyPath) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        previous = None
        for index, (key_node, value_node) in enumerate(node.value):
            line = key_node.start_mark.line + 1
            if problem := self._check_key(key_node, previous, keys):
                mapping[index] = problem
                continue
            key = normalize_key(key_node.value)
            previous = key, value_node
            if first_line := self.lines.get(path := (*keys, key)):
                mapping[key] = ConfigProblem(
                    path, line, f"it is also set on line {first_line}. Keep one"
                )
                continue
            self.lines[path] = line
            if (value := self._convert_node(value_node, path)) is None:
                self.null_keys.append(path)
            else:
                mapping[key] = value
        return mapping

    def _check_key(
        self, node: yaml.Node, previous: tuple[str, yaml.Node] | None, keys: KeyPath
    ) -> ConfigProblem | None:
        """Detect a spurious key in a flow mapping, caused by a comma or by `key:value`.

        Such a key may be part of a secret, so it is shown only if it has a harmless form.
        """
        line, source = node.start_mark.line + 1, self._get_source(node)
        has_colon = re.match(" *:", self.text[node.end_mark.pointer :])
        previous_key, previous_value = previous or ("", node)
        joined = self._get_source(previous_value, node)
        splits_credential = previous_key in _CREDENTIAL_KEYS and re.match(r"[^'\" ]+,\S", joined)
        if not splits_credential:
            if isinstance(node, yaml.ScalarNode) and has_colon and _VALID_KEY.fullmatch(source):
                return None
            if source[:1].isspace():
                return ConfigProblem(
                    keys, line, "It is indented with non-breaking spaces. Retype them"
                )
            if match := re.fullmatch(r"([^\W\d][\w-]*) *[:= ](.*)", source, re.DOTALL):
                is_harmless = _HARMLESS_VALUE.fullmatch(match[2])
                if is_harmless or not is_secret((previous_key,), ""):
                    keys = (*keys, normalize_key(match[1]))
                is_shown = is_harmless and not is_secret(keys, source)
                return ConfigProblem(
                    keys, line, _format_value_prefix(source, is_shown) + _COLON_ADVICE
                )
            if has_colon or not previous:
                return ConfigProblem(keys, line, _COLON_ADVICE)
        keys = (*keys, previous_key)
        is_shown = not is_secret(keys, joined)
        is_number = is_shown and _NUMBER_TEXT.fullmatch(joined)
        advice = NUMBER_ADVICE if is_number else f"{QUOTING_ADVICE}, or a list in [brackets]"
        cause = f"In braces, a comma ends the value. {advice}"
        return ConfigProblem(keys, line, _format_value_prefix(joined, is_shown) + cause)


def _format_value_prefix(source: str, is_shown: object) -> str:
    return f"{source!r} is invalid. " if is_shown else ""
