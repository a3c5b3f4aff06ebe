import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from keelrl import RayVirtualCluster


@pytest.fixture(scope="module")
def cluster():
    with RayVirtualCluster([2], use_gpus=False) as cluster:
        yield cluster


@pytest.fixture
def launch(tmp_path):
    """Start a driver script in a process group of its own."""
    started = []

    def start(source, *interpreter_arguments):
        script = tmp_path / "driver.py"
        script.write_text(textwrap.dedent(source))
        process = subprocess.Popen(
            [sys.executable, *interpreter_arguments, str(script)],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()
