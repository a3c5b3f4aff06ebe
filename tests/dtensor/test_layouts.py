from pathlib import Path

import pytest

import keelrl
from keelrl.testing import check_policy
from tests.ranks import pytest_on_ranks

RAY_LAYOUTS = {
    "data": (2, {}),
    "tensor": (2, {"parallel": {"tensor": 2}}),
    "context": (2, {"parallel": {"context": 2}}),
    "data, tensor": (4, {"parallel": {"tensor": 2}}),
    "copies, data": (4, {"dtensor": {"replicate": 2}}),
}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.acceptance)])
def test_layouts_under_torchrun(ranks):
    assert " passed" in pytest_on_ranks(ranks, Path(__file__).with_name("layouts_on_ranks.py"))


@pytest.mark.acceptance
def test_hybrids_and_published_files_on_two_ranks():
    assert " passed" in pytest_on_ranks(2, Path(__file__).with_name("models_on_ranks.py"))


@pytest.mark.acceptance
@pytest.mark.parametrize("layout", RAY_LAYOUTS)
def test_layouts_on_ray(layout, tiny, tmp_path):
    ranks, config = RAY_LAYOUTS[layout]
    with keelrl.RayVirtualCluster([ranks]) as cluster:
        check_policy(
            keelrl.load_backend("dtensor"), tiny("qwen3", tie_word_embeddings=True), tmp_path, cluster, **config
        )


@pytest.mark.parametrize(
    ("ranks", "config", "message"),
    [
        (3, {"parallel": {"tensor": 2}}, "tensor 2 does not divide the cluster's 3 rank"),
        (4, {"parallel": {"tensor": 4}}, "is 4, which does not divide the model's 2 key-value heads"),
        (2, {"parallel": {"pipeline": 2}}, "no pipeline parallelism"),
        (4, {"dtensor": {"replicate": 3}}, "3 does not divide the 4 data-parallel"),
    ],
)
def test_an_impossible_layout_is_refused_before_ray_starts(ranks, config, message, tiny):
    with pytest.raises(keelrl.ConfigError, match=message):
        keelrl.load_backend("dtensor").from_pretrained(tiny("llama"), keelrl.RayVirtualCluster([ranks]), **config)


def test_tensor_parallel_groups_are_runs_of_bundles(tiny):
    with keelrl.load_backend("dtensor").from_pretrained(tiny("llama")) as policy:
        policy.config = keelrl.PolicyConfig("any", parallel={"tensor": 2})
        assert policy._get_tied_worker_bundle_indices(keelrl.RayVirtualCluster([2, 4])) == [[0, 1], [2, 3], [4, 5]]
