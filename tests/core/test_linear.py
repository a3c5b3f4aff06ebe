import subprocess
import sys

import pytest
import torch
from torch.profiler import profile

from keelrl.toolkit.cpu import matmul as module
from keelrl.toolkit.cpu.matmul import linear


@pytest.fixture(autouse=True, params=[False, True])
def onednn(request, monkeypatch):
    chosen = request.param and torch.backends.mkldnn.is_available()
    monkeypatch.setattr(module, "onednn_is_faster", lambda: chosen)
    monkeypatch.setenv("KEELRL_DEVICE", "cpu")
    torch.manual_seed(0)
    return chosen


def operands(rows):
    return [torch.randn(*rows, 260)[..., 3:], torch.randn(300, 257) / 16, torch.randn(300)]


@pytest.mark.parametrize("rows", [(), (0,), (1,), (1, 7), (3, 2), (65,), (2, 40)])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_values_and_gradients_equal_float64s(rows, frozen):
    parts = [each.requires_grad_(index != frozen) for index, each in enumerate(operands(rows))]
    found, expected = linear(*parts), torch.nn.functional.linear(*(each.double() for each in parts)).float()
    with torch.no_grad():
        decoded = linear(*parts)
    assert decoded.is_contiguous()
    torch.testing.assert_close((found, decoded), (expected, expected))
    inputs = [each for each in parts if each.requires_grad]
    for weights in (torch.randn_like(found) / 8, torch.tensor(0.1).expand_as(found)):
        gradients = (torch.autograd.grad(each, inputs, weights, retain_graph=True) for each in (found, expected))
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("rows", [(5,), (100,)])
def test_autocast_applies(rows):
    parts = operands(rows)[:2]
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(linear(*parts), torch.nn.functional.linear(*parts))


@pytest.mark.parametrize("tuning", ["0", "1"])
def test_the_switch_turns_the_route_off(tuning, onednn, monkeypatch):
    monkeypatch.setenv("KEELRL_CPU_TUNING", tuning)
    with profile() as trace:
        linear(*operands((100,)))
    assert any("mkldnn" in event.name for event in trace.events()) == (onednn and tuning == "1")


MANY_LENGTHS = """
import psutil, torch
from keelrl.toolkit.cpu import matmul as linear
linear.onednn_is_faster = lambda: {onednn}
weight = torch.randn(256, 256, requires_grad=True)
for lengths in (range(65, 115), range(115, 315)):
    for length in lengths:
        linear.linear(torch.randn(length, 256, requires_grad=True), weight).sum().backward()
    print(psutil.Process().memory_info().rss >> 20)
"""


@pytest.mark.slow
def test_new_lengths_do_not_make_memory_grow(onednn, monkeypatch):
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        monkeypatch.delenv(name, raising=False)
    before, after = map(
        int, subprocess.check_output([sys.executable, "-c", MANY_LENGTHS.format(onednn=onednn)]).split()
    )
    assert after - before < 30
