"""The two ways to run a layer, as functions of tensors or through Megatron's modules, and `compile` on both."""

import pytest
import torch
from torch._dynamo.utils import counters

import keelrl
from keelrl.testing import PolicyConformance, check_policy
from tests.lora.checks import check_lora
from tests.megatron.parity import expected_logprobs, rows, write_model

pytestmark = pytest.mark.slow

IN_TRANSFORMERS = {
    "input_layernorm": "input_layernorm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "self_attention": "self_attn",
    "mlp": "mlp",
}


def halved(output):
    return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2


@pytest.mark.parametrize("change", ["hook", "forward"])
def test_what_a_transform_does_to_a_module_still_counts(change, tmp_path):
    model, data = write_model(tmp_path, "qwen3", num_hidden_layers=len(IN_TRANSFORMERS)), rows()

    def halve(module):
        if change == "hook":
            module.register_forward_hook(lambda _module, _inputs, output: halved(output))
        else:
            forward = module.forward
            module.forward = lambda *arguments, **keywords: halved(forward(*arguments, **keywords))

    with keelrl.load_backend("megatron").from_pretrained(tmp_path) as policy:
        ((stage,),) = policy.workers.call("modules")
        for layer, (ours, theirs) in enumerate(IN_TRANSFORMERS.items()):
            halve(stage.decoder.layers[layer].get_submodule(ours))
            halve(model.model.layers[layer].get_submodule(theirs))
        found = policy.get_logprobs(data)["logprobs"]
    expected = expected_logprobs(model, data["input_ids"], data["input_lengths"]).detach()
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


@pytest.fixture
def graphs():
    """The graphs that torch traces. They run as they are, which takes seconds where Inductor takes a minute."""
    traced = []

    def keep(graph, _inputs, **_options):
        traced.append(graph)
        return graph

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=keep):
        yield traced
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("architecture", "keys", "functions"),
    [
        ("qwen3", {"megatron": {"recompute": "layers"}}, 2),  # Before attention, and after it.
        ("deepseek_v3", {}, 5),  # Norms of three widths, the rotation and the gate.
    ],
)
def test_one_graph_serves_every_layer_and_length(architecture, keys, functions, graphs, tiny, tmp_path):
    model = tiny(architecture, num_hidden_layers=3)
    PolicyConformance(keelrl.load_backend("megatron"), model, tmp_path, compile=True, **keys).check_numbers()
    assert len(graphs) == 2 * functions  # With gradients and without.


@pytest.mark.acceptance
def test_compiled_layers_conform(tiny, tmp_path):
    torch.compiler.reset()
    counters.clear()
    check_policy(keelrl.load_backend("megatron"), tiny("qwen3"), tmp_path, compile=True)
    assert counters["stats"]["unique_graphs"] == 4


@pytest.mark.acceptance
@pytest.mark.parametrize(("architecture", "keys"), [("deepseek_v3", {}), ("qwen2", {"precision": "bfloat16"})])
def test_other_layers_conform_compiled(architecture, keys, tiny, tmp_path):
    backend = keelrl.load_backend("megatron")
    PolicyConformance(backend, tiny(architecture), tmp_path, compile=True, **keys).check_numbers()


@pytest.mark.acceptance
def test_compiled_adapters_equal_peft(tiny, tmp_path):
    check_lora(tiny("llama"), tmp_path, backend="megatron", compile=True)
