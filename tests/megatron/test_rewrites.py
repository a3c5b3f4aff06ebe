import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from keelrl import PluginError
from keelrl_megatron.compat.cpu import rewrite

IMPORTED_AND_FROZEN = """
import gc
from megatron.core.tensor_parallel import random

gc.freeze()  # As vLLM does once its engine is up.
from keelrl_megatron.compat import prepare_megatron

prepare_megatron()
tracker = random.CudaRNGStatesTracker()
tracker.add("stream", 1)
print(*tracker.get_states())
"""


def test_a_pattern_that_no_longer_matches_is_named():
    (root,) = find_spec("megatron").submodule_search_locations
    module = "megatron.core.tensor_parallel.layers"
    source = (Path(root) / "core/tensor_parallel/layers.py").read_text()
    assert "grad_output.matmul(weight)" not in rewrite(source, module)
    with pytest.raises(PluginError, match=r"tensor_parallel\.layers no longer has grad_output"):
        rewrite(source.replace("grad_output.matmul(weight)", "grad_output @ weight"), module)


@pytest.mark.slow
def test_functions_that_the_collector_has_frozen_are_mended_too():
    result = subprocess.run([sys.executable, "-c", IMPORTED_AND_FROZEN], capture_output=True, text=True)
    assert result.stdout.endswith("stream\n"), result.stderr[-2000:]
