"""The identity file and store. The sample is from a drawn scene, and is never regenerated."""

import base64
import json
import os
from pathlib import Path

import numpy as np
import pytest

from firmware_app.errors import FollowcamError
from firmware_app.images import to_png
from firmware_app.storage.identity_file import encode_identity, load_identity, save_identity
from firmware_app.storage.identity_store import IdentityStore, RememberedSubject, SubjectFile

SAMPLE = Path(__file__).parent / "samples/identity-1.json"
FIELDS = json.loads(SAMPLE.read_text())


def encode_vector(values):
    return base64.b64encode(np.array(values, "<f4").tobytes()).decode()


def test_version_1_opens_and_round_trips(tmp_path):
    identity = load_identity(SAMPLE)
    assert (identity.label, identity.image.shape) == ("person", (192, 192, 3))
    assert (len(identity.descriptors), len(identity.embeddings)) == (3, 1)
    assert json.loads(encode_identity(identity)) | {"image": ""} == FIELDS | {"image": ""}
    save_identity(tmp_path / "copy", identity)
    assert np.array_equal(load_identity(tmp_path / "copy").image, identity.image)


def test_files_and_new_directories_are_private_under_any_umask(tmp_path):
    identity = load_identity(SAMPLE)
    root = tmp_path / "new"
    umask = os.umask(0)
    try:
        save_identity(root / "nested/anna.json", identity)
        IdentityStore(root).save_identity("anna", identity)
        SubjectFile(root).write(RememberedSubject(identity=identity))
    finally:
        os.umask(umask)
    modes = [(path.is_dir(), path.stat().st_mode & 0o777) for path in (root, *root.rglob("*"))]
    assert sorted(modes) == [(False, 0o600)] * 3 + [(True, 0o700)] * 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an identity file"),
        (b"\x80\x04\x95", "not an identity file"),
        (b'{"version": 1}', "not an identity file"),
        pytest.param(SAMPLE.read_bytes()[:900], "damaged .it is not complete", id="truncated"),
        pytest.param(b" " * (1 << 21), "limit of 1 MB", id="oversized"),
        ({"version": 2}, "version 2, from a later release"),
        ({"version": None}, "version is missing"),
        ({"side_fraction": float("nan")}, "side_fraction: .* finite"),
        ({"framing": [0, 0, 0, 1]}, "framing: .* greater than"),
        ({"illumination": [1, 2]}, "illumination"),
        ({"box": [500, 500, 20, 20]}, "box: it is outside"),
        ({"descriptors": []}, "descriptors: .* at least 1"),
        ({"descriptors": [[encode_vector([1])] * 3]}, "descriptors: a vector has 1 numbers"),
        ({"embeddings": [encode_vector([0.1] * 3)]}, "3 numbers, not 512"),
        ({"embeddings": [encode_vector([np.nan] * 512)]}, "embeddings: .* not finite"),
        ({"image": FIELDS["image"][:400]}, "image: it cannot be decoded"),
        ({"image": base64.b64encode(to_png(np.zeros((9, 999), np.uint8))).decode()}, "up to 512"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, content, message):
    path = tmp_path / "anna.json"
    path.write_bytes(
        content if isinstance(content, bytes) else json.dumps(FIELDS | content).encode()
    )
    with pytest.raises(FollowcamError, match=message):
        load_identity(path)


def test_names_are_stored_as_given_inside_the_directory(tmp_path):
    store, identity = IdentityStore(tmp_path), load_identity(SAMPLE)
    names = ["..", "<b>Zoë & co", "😀" * 40]
    for name in names:
        store.save_identity(name, identity)
    assert store.list_names() == names
    for name in ("../operator", "a\0", "a\nb", " ", "x" * 41, "\udce9", None, 7):
        with pytest.raises(FollowcamError, match="Give a `name`"):
            store.save_identity(name, identity)
    for name in names:
        store.delete_identity(name)
    with pytest.raises(FollowcamError, match="no identity named"):
        store.load_identity(names[1])
    assert [path.name for path in tmp_path.rglob("*")] == ["identities"]


def test_remembered_subject_of_a_later_release_is_not_modified(tmp_path):
    file = SubjectFile(tmp_path)
    file.path.write_text(json.dumps(FIELDS | {"version": 2}))
    with pytest.raises(FollowcamError, match="later release"):
        file.write(RememberedSubject())
    assert file.path.exists()
