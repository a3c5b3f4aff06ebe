"""Tiny models in the forms in which real ones are published, and the check that an export can take their place."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import keelrl
from keelrl.testing import tiny_model
from keelrl.testing.batches import MixedLoss, branching_batch
from keelrl.testing.models import tiny_config, tiny_tokenizer
from tests.dtensor.hybrids import LINEAR

VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
QWEN_VIT = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
LLAMA4_VIT = {"image_size": 8, "intermediate_size": 64, "vision_output_dim": 16}
LLAMA4_VIT |= {"projector_input_dim": 16, "projector_output_dim": 16}
WRAPPERS = {
    "qwen3_5": ("qwen3_5_text", LINEAR, QWEN_VIT),
    "qwen3_5_moe": ("qwen3_5_moe_text", LINEAR, QWEN_VIT),
    "gemma3": ("gemma3_text", {}, VIT | {"image_size": 64}),
    "gemma4": ("gemma4_text", {"global_head_dim": 16}, VIT | {"num_key_value_heads": 2, "position_embedding_size": 8}),
    "llama4": ("llama4_text", {"attn_temperature_tuning": False, "intermediate_size_mlp": 48}, VIT | LLAMA4_VIT),
    "mistral3": ("mistral", {}, VIT | {"image_size": 8}),
    "qwen3_vl": ("qwen3_vl_text", MROPE, QWEN_VIT | {"deepstack_visual_indexes": [0]}),
}
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
BLOCK = (16, 12)  # It divides none of the sizes.


def write_wrapper(kind, folder, **sizes):
    text, overrides, vision = WRAPPERS[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, text_config=tiny_config(text, **overrides | sizes).to_dict(), vision_config=dict(vision)
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    # Qwen publishes a mixture's experts in one stack, as they are in memory.
    model.save_pretrained(folder, save_original_format=kind != "qwen3_5_moe")
    tiny_tokenizer().save_pretrained(folder)
    for name in PROCESSOR_FILES:
        (folder / name).write_text(json.dumps({"file": name}))
    tensors = load_file(folder / "model.safetensors")
    if kind.startswith("qwen3_5"):
        tensors["mtp.fc.weight"] = torch.randn(32, 64).bfloat16()
    if kind == "gemma3":
        tensors = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return load_clean(folder)


def write_fp8(architecture, folder):
    """Return the model that the codes and scales stand for. It has a multi-token prediction layer if it can."""
    tensors = load_file(tiny_model(architecture, folder) / "model.safetensors")
    plain, packed = dict(tensors), dict(tensors)
    if architecture == "deepseek_v3":
        tensors["model.layers.2.eh_proj.weight"] = torch.randn(32, 64)
    for name, weight in tensors.items():
        if name.endswith("_proj.weight"):
            grid = [-(-length // size) for length, size in zip(weight.shape, BLOCK, strict=True)]
            scales = (1 + torch.rand(grid)) / 100
            each = scales.kron(torch.ones(BLOCK))[: weight.shape[0], : weight.shape[1]]
            packed |= {name: (weight / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            plain[name] = packed[name].float() * each
    return _store(folder, plain, packed, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK})


def write_mxfp4(architecture, folder):
    tensors = load_file(tiny_model(architecture, folder, hidden_size=64, intermediate_size=96) / "model.safetensors")
    plain, packed = dict(tensors), dict(tensors)
    for name in (name for name in tensors if name.endswith("_proj")):
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    return _store(folder, plain, packed, {"quant_method": "mxfp4"})


QUANTIZED = {"deepseek_v3": write_fp8, "qwen3_moe": write_fp8, "gpt_oss": write_mxfp4}


def _store(folder, plain, packed, quantization):
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    model = load_clean(folder)
    model.load_state_dict({name: each.clone() for name, each in model.state_dict().items()}, assign=True)
    (folder / "model.safetensors").rename(folder / "plain")
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return model


def load_clean(folder):
    """Load a folder under the class that its config names."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, found = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    # transformers knows the prediction layer only by its number in the real model.
    found["unexpected_keys"] = set(found["unexpected_keys"]) - {"model.layers.2.eh_proj.weight"}
    assert not any(found.values()), found
    return model.eval()


@torch.no_grad()
def logprobs_of(model, data):
    ids = data["input_ids"]
    scores = model(input_ids=ids, use_cache=False).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return torch.nn.functional.pad(scores, (1, 0)) * (torch.arange(ids.shape[1]) < data["input_lengths"][:, None])


def check_drop_in(model, folder, export, backend="dtensor", cluster=None, **keys):
    """Train `model`, which is stored in `folder`, for a step, and compare the export with both."""
    data, keys = branching_batch(101), {"optimizer": {"lr": 1e-2, "weight_decay": 0.5}, "precision": "float32", **keys}
    with keelrl.load_backend(backend).from_pretrained(folder, cluster, **keys) as policy:
        before = policy.get_logprobs(data)["logprobs"]
        policy.train(data, MixedLoss())
        after = policy.get_logprobs(data)["logprobs"]
        policy.export_hf(export)
    exported = load_clean(export)
    assert type(exported) is type(model)
    assert (after - before).abs().max() > 0.05
    torch.testing.assert_close(before, logprobs_of(model, data), atol=1e-4, rtol=0)
    torch.testing.assert_close(after, logprobs_of(exported, data), atol=1e-4, rtol=0)

    stored = load_file(folder / ("plain" if (folder / "plain").exists() else "model.safetensors"))
    written = load_file(export / "model.safetensors")
    assert written.keys() == stored.keys()
    for name in stored:
        if any(part in name for part in ("vis", "multi_modal", "mtp", "eh_proj")):
            torch.testing.assert_close(written[name], stored[name], atol=0, rtol=0)
    for name in (name for name in PROCESSOR_FILES if (folder / name).exists()):
        assert (export / name).read_bytes() == (folder / name).read_bytes()
