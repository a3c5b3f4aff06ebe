import io
import os
import subprocess
import sys
import tarfile

import pytest

from tests.ranks import ROOT

RELEASED = "5e4e3ef"


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The released commit, unpacked from git's history."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"These tests need the history: git fetch --unshallow. {archive.stderr}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def python():
    """Run a program with `packages` in place of the installed ones, and return what it printed."""

    def run(program, cwd, packages=()):
        (cwd / "program.py").write_text(program)
        path = os.pathsep.join([*map(str, packages), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = {**os.environ, "PYTHONPATH": path}
        result = subprocess.run(
            [sys.executable, "program.py"], cwd=cwd, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr[-4000:]
        return result.stdout

    return run
