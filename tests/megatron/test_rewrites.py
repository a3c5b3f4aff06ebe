from importlib.util import find_spec
from pathlib import Path

import pytest

from keelrl import PluginError
from keelrl_megatron.compat.cpu import rewrite


def test_a_pattern_that_no_longer_matches_is_named():
    (root,) = find_spec("megatron").submodule_search_locations
    module = "megatron.core.tensor_parallel.layers"
    source = (Path(root) / "core/tensor_parallel/layers.py").read_text()
    assert "grad_output.matmul(weight)" not in rewrite(source, module)
    with pytest.raises(PluginError, match=r"tensor_parallel\.layers no longer has grad_output"):
        rewrite(source.replace("grad_output.matmul(weight)", "grad_output @ weight"), module)
