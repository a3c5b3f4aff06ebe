"""Try transformers' causal architectures as tiny random models, and write what works to the table in docs/models.md.

Usage: python scripts/models.py [MODEL_TYPE ...]. With names, only their rows are written again.
"""

import logging
import re
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as ARCHITECTURES

import keelrl
from keelrl.flops import convert_config_to_flops_config
from keelrl.testing import tiny_model
from keelrl.testing.batches import MixedLoss, branching_batch
from keelrl.testing.models import tiny_config
from keelrl.testing.oracle import Oracle

PAGE = Path(__file__).parents[1] / "docs/models.md"
HEADER = "| `model_type` | Fast path | Megatron | FLOPs | Why not the fast path |\n|---|---|---|---|---|\n"
SECONDS_EACH = 20
MOST_PARAMETERS = 10_000_000

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
# Beyond `tiny_config`. Each applies where the architecture has such a field.
SMALL = MAMBA | {
    **dict.fromkeys(("ffn_dim", "decoder_ffn_dim", "encoder_ffn_dim", "d_ff", "dff", "ffn_hidden_size"), 48),
    **dict.fromkeys(("intermediate_size_mlp", "shared_intermediate_size", "dense_intermediate_size"), 48),
    **dict.fromkeys(("word_embed_proj_dim", "embedding_size"), 32),
    **dict.fromkeys(("decoder_layers", "encoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("decoder_attention_heads", "encoder_attention_heads", "num_decoder_attention_heads"), 4),
    **dict.fromkeys(("swa_num_attention_heads", "swa_num_key_value_heads"), 4),
    "swa_head_dim": 16,
    "rotary_dim": 4,
    "chunk_size": 16,
    "n_groups": 2,
    "num_dense_layers": 1,
    "is_decoder": True,
    "decoder_start_token_id": 1,
}
# Where the default config lacks a kind of layer that the published models have, or does not shrink by those fields.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm3": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "gemma4_text": {"global_head_dim": 16},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4},
    },
    "deepseek_v4": {"q_lora_rank": 24, "o_lora_rank": 8, "o_groups": 2, "index_n_heads": 2, "index_head_dim": 16},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 7},
    "helium": {"head_dim": 8},
    "kimi_linear": {"linear_head_dim": 8, "linear_num_heads": 4},
    "longcat_flash": {"num_layers": 1, "zero_expert_num": 2, "moe_topk": 2, "expert_ffn_hidden_size": 16},
    "mamba2": {"num_heads": 4},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # transformers would zero that token's embedding as it loads the oracle.
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


class TooSlow(BaseException):
    """Not an Exception, which the code under trial might catch."""


def row(architecture: str) -> str:
    """Return an architecture's line of the table."""
    config = transformers.CONFIG_MAPPING[architecture]
    megatron = architecture in keelrl.discovery.names("keelrl_megatron_families")
    try:
        with time_limit():
            fast, reason = fast_path(config)
    except TooSlow:
        fast, reason = "not tried", f"the trial takes more than {SECONDS_EACH} s"
    cells = [f"`{architecture}`", fast, "yes" if megatron else "no family", flops(config), reason.replace("|", "/")]
    return f"| {' | '.join(cells)} |\n"


def language_model_of(config_class: type) -> str:
    inner = config_class().text_config if "text_config" in config_class.sub_configs else None
    inner = getattr(inner, "model_type", None)
    return inner if inner in ARCHITECTURES else config_class.model_type


def flops(config_class: type) -> str:
    try:
        convert_config_to_flops_config(config_class())
    except Exception:  # No formula, or no default config to ask about.
        return "no formula"
    return "yes"


def fast_path(config_class: type) -> tuple[str, str]:
    """Take a step, compare it with plain transformers, and say on which path it ran."""
    data = branching_batch(101).slice(0, 6)
    with tempfile.TemporaryDirectory() as folder:
        keys = {"precision": "float32", "max_grad_norm": None}
        try:
            architecture = language_model_of(config_class)
            tiny_model(architecture, folder, **small_sizes(architecture))
            oracle = Oracle(keelrl.PolicyConfig(folder, **keys))
            logprobs, (_, norm) = oracle.logprobs(data), oracle.step(data, MixedLoss())
        except Exception as error:
            print(f"{config_class.model_type}: {error!r:.200}", file=sys.stderr)
            return "not tried", "no tiny model of it runs in transformers"
        try:
            with keelrl.load_backend("dtensor").from_pretrained(folder, **keys) as policy:
                obstacle = policy.workers.worker.route.obstacle
                found = policy.get_logprobs(data)["logprobs"], float(policy.train(data, MixedLoss())["grad_norm"])
        except keelrl.ModelError as error:
            return "refused", str(error).replace(folder, architecture).partition(". ")[0].rstrip(".")
        except Exception as error:
            return "fails", repr(error).replace(folder, architecture)[:120]
    if not torch.allclose(found[0], logprobs, atol=1e-4, rtol=0) or abs(found[1] - norm) > 1e-3 * norm:
        print(f"{architecture}: {(found[0] - logprobs).abs().max()}, {found[1]} for {norm}", file=sys.stderr)
        return "fails", "its numbers differ from transformers'"
    return ("no", obstacle) if obstacle else ("yes", "")


def small_sizes(architecture: str) -> dict[str, object]:
    """Shrink a config to the fewest layers that have each of its kinds."""
    default = transformers.CONFIG_MAPPING[architecture]()
    sizes = {name: size for name, size in SMALL.items() if name in vars(default)} | OVERRIDES.get(architecture, {})
    kinds = vars(default).get("layer_types") or []
    layers = max((kinds.index(kind) + 1 for kind in kinds), default=0)
    if 2 < layers <= 8 and "layer_types" not in sizes:
        sizes["num_hidden_layers"] = layers
    with torch.device("meta"):
        blank = transformers.AutoModelForCausalLM.from_config(tiny_config(architecture, **sizes))
    if blank.num_parameters() > MOST_PARAMETERS:
        name, largest = max(blank.named_parameters(), key=lambda each: each[1].numel())
        raise ValueError(f"It is still large: {name} is {list(largest.shape)}.")
    return sizes


@contextmanager
def time_limit() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise TooSlow

    # By CPU time, so that a loaded machine gives the same table.
    previous = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, SECONDS_EACH)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def written_rows() -> dict[str, str]:
    table = PAGE.read_text().partition(HEADER)[2]
    return {match[1]: match[0] for match in re.finditer(r"\| `(.+?)` .*\n", table)}


def main(architectures: list[str]) -> None:
    if unknown := set(architectures) - set(ARCHITECTURES):
        sys.exit(f"transformers has no causal model of the type {', '.join(sorted(unknown))}.")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(1)
    keelrl.load_backend("dtensor")
    text, rows = PAGE.read_text().partition(HEADER)[0], written_rows()
    for architecture in architectures or ARCHITECTURES:
        rows[architecture] = row(architecture)
        print(rows[architecture], end="", flush=True)
        PAGE.write_text(text + HEADER + "".join(rows[name] for name in sorted(ARCHITECTURES) if name in rows))


if __name__ == "__main__":
    main(sys.argv[1:])
