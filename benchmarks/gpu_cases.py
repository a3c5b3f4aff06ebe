"""The cases of `make gpu-check`. Each runs on the GPU if there is one, and takes a scratch folder last."""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import keelrl
from keelrl import device
from keelrl.testing import check_policy, tiny_model
from keelrl.testing.batches import MixedLoss, branching_batch
from keelrl.testing.transport import TransportConformance
from keelrl.toolkit.attention import varlen
from tests.dtensor.published import write_wrapper

GROUP = 8
VLLM_SIZES = {"head_dim": 64, "hidden_size": 128, "intermediate_size": 256, "vocab_size": 128}
WRAPPERS = {"llama4": {"num_experts_per_tok": 1}, "qwen3_5": {"linear_key_head_dim": 128, "linear_value_head_dim": 128}}
"""Multimodal models of which the policy builds only the language model, with what vLLM's kernels ask of them."""


def conformance(architecture: str, precision: str, scratch: Path) -> None:
    # Rounding in bfloat16 would send some tokens to other experts, so there each token takes them all.
    shape = {"num_experts_per_tok": 4} if (architecture, precision) == ("qwen3_moe", "bfloat16") else {}
    model = tiny_model(architecture, scratch / "model", **shape)
    check_policy(keelrl.load_backend("dtensor"), model, scratch, precision=precision)


def ipc_between_processes(_scratch: Path) -> None:
    suite = TransportConformance()
    suite.transport = keelrl.load_transport("ipc")
    suite.test_every_dtype_shape_and_size_arrives_bit_for_bit()


def refit(scratch: Path) -> None:
    keys = {"precision": "float32", "optimizer": {"lr": 1e-2}, "generation": {"backend": "hf", "max_new_tokens": 4}}
    with keelrl.load_backend("dtensor").from_pretrained(tiny_model("qwen3", scratch), **keys) as policy:
        policy.train(branching_batch(101), MixedLoss())
        output = policy.generate(keelrl.BatchedDataDict.from_sequences([[5, 6, 7]]))
        rows = {"input_ids": output["output_ids"], "input_lengths": output["unpadded_sequence_lengths"]}
        expected = policy.get_logprobs(rows)["logprobs"]
    torch.testing.assert_close(output["logprobs"][:, 3:], expected[:, 3:], atol=1e-4, rtol=0)


def follows_training(
    generator: str, ranks: int, apart: int, transport: str | None, tensor: int, scratch: Path, wrapper: str = ""
) -> dict:
    """Train on Ray, with a generator on the same GPUs or on `apart` others, and compare their logprobs."""
    generation = {"backend": generator, "refit_transport": transport, "max_new_tokens": 4, "refit": {"checksums": True}}
    keys = {"generation": generation, "optimizer": {"name": "sgd", "lr": 1.0}, "max_total_sequence_length": 256}
    keys |= {"vllm": {"tensor_parallel_size": tensor}} if generator == "vllm" else {}
    if wrapper:
        write_wrapper(wrapper, scratch, **VLLM_SIZES | WRAPPERS[wrapper])
    else:
        tiny_model("qwen3", scratch, **VLLM_SIZES)
    prompts = keelrl.BatchedDataDict.from_sequences(torch.randint(3, 100, (2 * ranks, 150)))
    with ExitStack() as running:
        cluster = running.enter_context(keelrl.RayVirtualCluster([ranks]))
        keys["generation_cluster"] = running.enter_context(keelrl.RayVirtualCluster([apart])) if apart else None
        policy = running.enter_context(keelrl.load_backend("dtensor").from_pretrained(scratch, cluster, **keys))
        for _ in range(2):
            output = policy.generate(prompts, min_new_tokens=4)
            rows = {"input_ids": output["output_ids"], "input_lengths": output["unpadded_sequence_lengths"]}
            error = (output["logprobs"] - policy.get_logprobs(rows)["logprobs"])[:, 150:].abs().mean().item()
            policy.train(branching_batch(101), MixedLoss())
            stale = (output["logprobs"] - policy.get_logprobs(rows)["logprobs"])[:, 150:].abs().mean().item()
            assert error < stale / 4, f"The generator is off by {error}, and would be by {stale} without a refit."
        report = policy.refit()
    return {"logprob_error": error, "transport": report.transport, "direct_bytes": sum(report.direct_bytes)}


def offload(scratch: Path) -> None:
    with keelrl.load_backend("dtensor").from_pretrained(tiny_model("llama", scratch)) as policy:
        policy.train(branching_batch(101), MixedLoss())
        held = [torch.cuda.memory_allocated()]
        for move in (policy.offload_before_refit, policy.offload_after_refit):
            move()
            held.append(torch.cuda.memory_allocated())
        policy.train(branching_batch(101), MixedLoss())
    assert held[0] > held[1] > held[2], f"bytes on the device: {held}"


def step_beside_transformers(shape: dict, scratch: Path, prompt: int, response: int, groups: int) -> dict:
    """Sample and train on groups of 8, in keelrl and in a plain transformers loop. The second step is timed."""
    model = tiny_model("qwen3", scratch, **shape)
    prompts = torch.randint(3, 100, (groups, prompt)).repeat_interleave(GROUP, 0)
    generation = {"min_new_tokens": response, "max_new_tokens": response}
    with keelrl.load_backend("dtensor").from_pretrained(
        model, generation=generation, init_reference_model=False
    ) as ours:
        seconds, trained = _second_call(partial(_keelrl_step, ours, prompts))
        kernel = varlen.fused_kernel(
            device.default_device(), device.compute_dtype(None), ours.pretrained.hf_config.head_dim
        )
    plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device.default_device())
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-6, fused=True)
    plain_seconds, _ = _second_call(partial(_plain_step, plain, optimizer, prompts.to(plain.device), response))
    tokens = len(prompts) * (prompt + response)
    return {
        "tokens_per_second": tokens / seconds,
        "plain_tokens_per_second": tokens / plain_seconds,
        "training_tokens_per_second": trained["tokens_per_second"],
        "training_mfu": trained["mfu"],
        "mfu_peak_source": trained["mfu_peak_source"],
        "variable_length_kernel": kernel is not None,
    }


def _second_call(step):
    step()
    device.synchronize()
    started = time.perf_counter()
    result = step()
    device.synchronize()
    return time.perf_counter() - started, result


def _keelrl_step(policy, prompts: torch.Tensor) -> dict:
    output = policy.generate(keelrl.BatchedDataDict.from_sequences(prompts))
    ids = output["output_ids"]
    mask = (torch.arange(ids.shape[1]) >= prompts.shape[1]).expand_as(ids)
    data = {"input_ids": ids, "input_lengths": output["unpadded_sequence_lengths"], "token_mask": mask}
    return policy.train(data, lambda logprobs, _data, _rows, tokens: (-logprobs.sum() / tokens, {}))


def _plain_step(model, optimizer, prompts: torch.Tensor, response: int) -> None:
    autocast = partial(torch.autocast, prompts.device.type, torch.bfloat16, enabled=prompts.is_cuda)
    lengths = {"min_new_tokens": response, "max_new_tokens": response}
    with autocast():
        rows = model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=True, top_k=None, **lengths)
    for batch in rows.split(GROUP // 2):
        with autocast():
            logits = model(batch[:, :-1], logits_to_keep=response, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), batch[:, -response:].flatten())
        (loss * len(batch) / len(rows)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
