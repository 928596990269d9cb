"""The identities in `state_dir`: those saved under a name, and the remembered subject."""

import os
import unicodedata
from pathlib import Path

from pydantic import BaseModel, InstanceOf

from firmware_app.association.identity import Identity
from firmware_app.errors import FollowcamError
from firmware_app.files import create_private_directory, save_private_file
from firmware_app.storage.identity_file import (
    DIRECTORY_MODE,
    FILE_MODE,
    VERSION,
    decode_identity,
    encode_identity,
    load_identity,
    read_fields,
)
from firmware_app.storage.state import StoredFile, check_file_version

_MAX_NAME_LENGTH = 40
_MAX_IDENTITY_COUNT = 100


def _is_valid_name(name: str) -> bool:
    has_control = any(unicodedata.category(each) in ("Cc", "Cs") for each in name)
    is_canonical = name == unicodedata.normalize("NFC", name).strip()
    return 0 < len(name) <= _MAX_NAME_LENGTH and is_canonical and not (has_control or "/" in name)


class IdentityStore:
    """identities/NAME.json. Errors may contain a name, so they must not be logged or published."""

    def __init__(self, state_dir: Path) -> None:
        self._directory = state_dir / "identities"

    def list_names(self) -> list[str]:
        names = (path.name.removesuffix(".json") for path in self._directory.glob("*.json"))
        return sorted(filter(_is_valid_name, names), key=str.casefold)

    def get_path(self, name: object) -> Path:
        """Raises unless `name` is valid. It need not exist."""
        name = unicodedata.normalize("NFC", name).strip() if isinstance(name, str) else ""
        if not _is_valid_name(name):
            raise FollowcamError(
                f"Give a `name` of 1 to {_MAX_NAME_LENGTH} characters, on one line and without /."
            )
        return self._directory / f"{name}.json"

    def _find_path(self, name: object) -> Path:
        if not (path := self.get_path(name)).is_file():
            raise FollowcamError(f"There is no identity named {name}. It may have been deleted.")
        return path

    def load_identity(self, name: object) -> Identity:
        return load_identity(self._find_path(name), f"the identity {name}")

    def save_identity(self, name: object, identity: Identity) -> None:
        """Replaces any identity of the same name."""
        path = self.get_path(name)
        if not path.exists() and len(self.list_names()) >= _MAX_IDENTITY_COUNT:
            raise FollowcamError(f"The limit is {_MAX_IDENTITY_COUNT} identities. Delete one.")
        check_file_version(path, VERSION)
        create_private_directory(self._directory, DIRECTORY_MODE)
        save_private_file(path, encode_identity(identity), FILE_MODE)

    def delete_identity(self, name: object) -> None:
        self._find_path(name).unlink(missing_ok=True)


class RememberedSubject(BaseModel):
    """The operator's selection, if any, and the target settings under which it was made."""

    identity: InstanceOf[Identity] | None = None
    settings_digest: str = ""


class SubjectFile(StoredFile[RememberedSubject]):
    """subject.json: an identity file with a `settings_digest`. No damaged copy is retained."""

    def __init__(self, state_dir: Path) -> None:
        super().__init__(state_dir / "subject.json", RememberedSubject)

    def read(self) -> RememberedSubject | None:
        if not os.path.exists(self.path):
            return None
        fields = read_fields(self.path, str(self.path))
        return RememberedSubject(
            identity=decode_identity(fields, str(self.path)),
            settings_digest=str(fields.get("settings_digest")),
        )

    def write(self, value: RememberedSubject) -> None:
        """Without an identity, it deletes the file."""
        check_file_version(self.path, VERSION)
        if value.identity:
            content = encode_identity(value.identity, settings_digest=value.settings_digest)
            save_private_file(self.path, content, FILE_MODE)
        elif os.path.exists(self.path):
            self.path.unlink()
