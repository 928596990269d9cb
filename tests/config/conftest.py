import pytest

from firmware_app.settings import load_settings


@pytest.fixture
def load(tmp_path):
    def load_content(content):
        (tmp_path / "f.yaml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return load_settings(tmp_path / "f.yaml")

    return load_content
