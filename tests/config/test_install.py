"""Installation. pip is stubbed, and Python 3.15 is simulated."""

import configparser
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from firmware_app.service.install import install_service
from firmware_app.settings import load_settings

ROOT = Path(__file__).parents[2]
PYTHON = os.path.realpath(sys.executable)
SITE_CUSTOMIZE = """
import os, sys, venv
venv.EnvBuilder._setup_pip = lambda *arguments: None
if minor := os.environ.get("SIMULATED_MINOR"):
    sys.version_info = (3, int(minor), 0)
"""


class Machine:
    """A clone, and a PATH that has only the interpreters that a test adds."""

    def __init__(self, directory):
        self.directory = directory
        for name in ("install", "setup.py"):
            shutil.copy(ROOT / name, directory)
        (directory / "bin").mkdir()
        for name in ("dirname", "getconf", "grep", "realpath"):
            (directory / "bin" / name).symlink_to(shutil.which(name))
        stubs = directory / "stubs"
        stubs.mkdir()
        (stubs / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
        (stubs / "pip.py").write_text(
            "import sys\nif __name__ == '__main__': print(sys.prefix, *sys.argv[1:])"
        )
        self._environment = {
            "PATH": str(directory / "bin"),
            "HOME": str(directory),
            "PYTHONPATH": str(stubs),
        }

    def add_python(self, relative_path, minor=""):
        path = self.directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'#!/bin/sh\nSIMULATED_MINOR={minor} exec "{PYTHON}" "$@"\n')
        path.chmod(0o755)

    def run(self, *command):
        return subprocess.run(
            command, cwd=self.directory, env=self._environment, capture_output=True, text=True
        )


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    "path", ["bin/python3", "bin/python3.10", ".pyenv/versions/3.12.1/bin/python3"]
)
def test_install_finds_a_supported_python(machine, tmp_path, path):
    machine.add_python("bin/python3", minor=15)
    machine.add_python(path)
    assert machine.run("./install", "dev").stdout == f"{tmp_path}/.venv install -q -e .[dev]\n"


def test_install_replaces_only_an_unusable_environment(machine, tmp_path):
    machine.add_python("bin/python3.14")
    machine.add_python(".venv/bin/python", minor=15)
    (tmp_path / ".venv/pyvenv.cfg").write_text("version = 3.15.0\n")
    assert "Replacing .venv" in machine.run("./install").stderr
    (tmp_path / ".venv/package").touch()
    assert machine.run("./install").stdout == f"{tmp_path}/.venv install -q -e .\n"
    assert (tmp_path / ".venv/package").exists()


def test_prefix_installs_a_copy_and_deletes_no_unrelated_file(machine, tmp_path):
    machine.add_python("bin/python3")
    (tmp_path / "opt").mkdir()
    (tmp_path / "opt/notes").touch()
    result = machine.run("./install", "--prefix", "opt", "all")
    assert result.stdout == f"{tmp_path}/opt install -q .[all]\n"
    assert (tmp_path / "opt/notes").exists()


def test_install_with_only_3_15_explains_how_to_get_3_14(machine, tmp_path):
    machine.add_python("bin/python3", minor=15)
    result = machine.run("./install")
    assert (result.returncode, (tmp_path / ".venv").exists()) == (1, False)
    assert "uv python install 3.14" in result.stderr


def test_setup_rejects_exactly_the_versions_that_the_metadata_excludes(machine):
    metadata = configparser.ConfigParser()
    metadata.read(ROOT / "setup.cfg")
    assert metadata["options"]["python_requires"] == ">=3.10,<3.15"
    for minor in (9, 10, 14, 15):
        machine.add_python("bin/python3", minor)
        result = machine.run("bin/python3", "-c", "import setup")
        assert ("run ./install instead" in result.stderr) == (minor in (9, 15))


def test_service_install_copies_utf_16_settings(tmp_path):
    config = tmp_path / "f.yaml"
    config.write_text("state_dir: here\nmqtt: {password: s\u00e9cret}\n", "utf-16")
    steps = install_service("porch", config, None, tmp_path)
    next(steps)  # writes the settings
    steps.close()
    settings = load_settings(tmp_path / "etc/followcam/porch.yaml")
    assert settings.mqtt.password == "s\u00e9cret"
    assert settings.state_dir == Path("/var/lib/followcam/porch")
