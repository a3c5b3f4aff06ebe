import pytest

import keelrl

pytestmark = pytest.mark.slow

NAME = "CUDA_DEVICE_MAX_CONNECTIONS"


class Asked(Exception):
    pass


class TwoBundles(keelrl.LocalCluster):
    def world_size(self):
        return 2

    def bundles(self, workers_per_node=None, group_size=1):
        return [0, 1]

    def start_workers(self, make_worker, **_):
        raise Asked(dict(make_worker.defaults))


@pytest.mark.parametrize(
    ("parallel", "own", "expected"),
    [({"tensor": 2}, None, "1"), ({"context": 2}, None, "1"), ({"tensor": 2}, "8", "8"), ({}, None, None)],
)
def test_workers_get_one_cuda_queue_where_megatron_asks_for_it(tiny, monkeypatch, parallel, own, expected):
    monkeypatch.setenv(NAME, own) if own else monkeypatch.delenv(NAME, raising=False)
    with pytest.raises(Asked) as asked:
        keelrl.load_backend("megatron").from_pretrained(tiny("llama"), TwoBundles(), parallel=parallel)
    assert asked.value.args[0].get(NAME) == expected
