"""A short comparison with transformers, for the many variants that need not each run the whole conformance suite."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import keelrl
from keelrl_megatron.model import experts

VOCAB = 61
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXTURE = {"moe_intermediate_size": 12, "num_experts_per_tok": 2}
SIZES = {
    "qwen3": {"head_dim": 12},
    "qwen3_moe": {**MIXTURE, "num_experts": 4, "norm_topk_prob": True},
    "qwen2_moe": {**MIXTURE, "num_experts": 4, "shared_expert_intermediate_size": 20},
    "mixtral": {"num_local_experts": 4},
    "glm4_moe": {**MIXTURE, "head_dim": 16, "n_routed_experts": 8, "n_group": 2, "routed_scaling_factor": 1.5},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 12,
        "sliding_window": 4,
        "swiglu_limit": 1.0,
    },
    "deepseek_v3": {
        **MIXTURE,
        **{"num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1},
        **{"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 10},
    },
}


def write_model(folder, model_type, **overrides):
    """Save a model in which norms, biases and buffers are random too, and return it."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **COMMON | SIZES.get(model_type, {}) | overrides)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        tensor.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.save_pretrained(folder)  # Under torchrun, only the first rank writes.
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    return model


def rows():
    """Seven rows of different lengths, some of which begin alike."""
    generator = torch.Generator().manual_seed(1)
    prefix = torch.randint(VOCAB, (6,), generator=generator).tolist()
    tails = [torch.randint(VOCAB, (length,), generator=generator).tolist() for length in (3, 9, 1, 5, 14, 2, 7)]
    batch = keelrl.BatchedDataDict.from_sequences(
        [prefix * (index % 2) + [3, *tail] for index, tail in enumerate(tails)]
    )
    columns = torch.arange(batch["input_ids"].shape[1])
    batch["token_mask"] = ((columns > 0) & (columns < batch["input_lengths"][:, None])).float()
    return batch


def prompted_rows():
    """Two prompts of 13 tokens with four responses each, of which 20 tokens hold only one."""
    generator = torch.Generator().manual_seed(2)
    prompts, tails = (torch.randint(VOCAB, size, generator=generator).tolist() for size in ((2, 13), (8, 5)))
    batch = keelrl.BatchedDataDict.from_sequences([[*prompts[row % 2], row, *tails[row]] for row in range(8)])
    batch["token_mask"] = (torch.arange(19) > 13).expand(8, -1).float()
    return batch


def likelihood(logprobs, data, _rows, tokens):
    return -(logprobs * data["token_mask"]).sum() / tokens, {}


def expected_logprobs(model, ids, lengths):
    logprobs = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).squeeze(2)
    return torch.nn.functional.pad(logprobs, (1, 0)) * (torch.arange(ids.shape[1]) < lengths[:, None])


def expected_step(model, optimizer, batch, extra_loss=None, max_norm=1.0):
    logprobs = expected_logprobs(model, batch["input_ids"], batch["input_lengths"])
    loss = likelihood(logprobs, batch, None, batch["token_mask"].sum())[0]
    optimizer.zero_grad()
    (loss + (extra_loss() if extra_loss else 0)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    return norm.item()


def assert_same_weights(policy, model, folder, atol=1e-5):
    policy.export_hf(folder)
    exported, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=atol, rtol=0)


def assert_matches(model, folder, cluster=None, **keys):
    """Compare scoring, sampling and two steps, in the second of which prompts span micro-batches.

    AdamW's large epsilon makes an update proportional to its gradient.
    """
    update = {"lr": 0.5, "eps": 1.0, "weight_decay": 0.01}
    keys = {"optimizer": update, "max_tokens_per_micro_batch": 20, "generation": {"max_new_tokens": 5}} | keys
    batch, optimizer = rows(), torch.optim.AdamW(model.parameters(), **update)
    with keelrl.load_backend("megatron").from_pretrained(folder, cluster, **keys) as policy:
        before = expected_logprobs(model, batch["input_ids"], batch["input_lengths"]).detach()
        torch.testing.assert_close(policy.get_logprobs(batch)["logprobs"], before, atol=2e-5, rtol=0)
        for data in (batch, prompted_rows()):
            step = policy.train(data, likelihood)
            norm = float(step["grad_norm"])
            torch.testing.assert_close(norm, expected_step(model, optimizer, data), atol=0, rtol=1e-4)
        parallel, ranks = policy.config.parallel, cluster.world_size() if cluster else 1
        prompts = 8 if parallel.pipeline > 1 else max(2, ranks // (parallel.tensor * parallel.context))
        assert step["forwarded_tokens"] == prompts * 13 + 8 * 5
        assert_same_weights(policy, model, folder.with_name(f"{folder.name}-trained"))
        torch.testing.assert_close(policy.get_reference_policy_logprobs(batch)["logprobs"], before, atol=2e-5, rtol=0)

        sampled = policy.generate(batch)
        expected = expected_logprobs(model, sampled["output_ids"], sampled["unpadded_sequence_lengths"]).detach()
        expected *= torch.arange(expected.shape[1]) >= batch["input_lengths"][:, None]
        torch.testing.assert_close(sampled["logprobs"], expected, atol=1e-4, rtol=0)


def assert_balances(folder, cluster=None, **keys):
    """Compare a step with the load-balancing loss. Each row is a micro-batch of its own, at any layout."""
    model, batch, weight = write_model(folder, "qwen3_moe"), rows(), 0.5

    def imbalance():
        total, lengths = 0, batch["input_lengths"] - 1  # A row's last token predicts nothing, and is never routed.
        for ids, length in zip(batch["input_ids"], lengths, strict=True):
            for logits in model(ids[None, :length], output_router_logits=True).router_logits:
                share_of_choices = logits.topk(2).indices.flatten().bincount(minlength=4) / (2 * length)
                total += 4 * (share_of_choices * logits.softmax(-1).mean(0)).sum() * length
        return weight * total / lengths.sum()

    keys["megatron"] = {"moe_aux_loss_coeff": weight, **keys.get("megatron", {})}
    keys |= {"optimizer": {"name": "sgd", "lr": 1.0}, "train_micro_batch_size": 1}
    with keelrl.load_backend("megatron").from_pretrained(folder, cluster, **keys) as policy:
        policy.train(batch, likelihood)
        expected_step(model, torch.optim.SGD(model.parameters(), lr=1.0), batch, imbalance)
        assert_same_weights(policy, model, folder.with_name("balanced"))


def assert_reads_experts_in_place(folder, monkeypatch, cluster=None, **keys):
    """Compare a mixture with transformers, and see that its grouped matmuls read the parameters' own memory."""
    model, stack, in_place = write_model(folder, "qwen3_moe"), experts._stacked, []

    def stacked(weights):
        whole = stack(weights)
        in_place.append(whole.data_ptr() == weights[0].data_ptr())
        return whole

    monkeypatch.setattr(experts, "_stacked", stacked)
    assert_matches(model, folder, cluster, **keys)
    assert set(in_place) == {True}


def assert_calibrates(folder, cluster=None, **keys):
    """Compare KV-cache scales with the largest keys and values in transformers' own cache."""
    model, batch = write_model(folder, "qwen3"), rows()
    with keelrl.load_backend("megatron").from_pretrained(folder, cluster, **keys) as policy:
        scales = policy.calibrate_kv_scales(batch)
    caches = [
        model(ids[None, :n]).past_key_values for ids, n in zip(batch["input_ids"], batch["input_lengths"], strict=True)
    ]
    for layer in range(2):
        for name, part in (("k_scale", "keys"), ("v_scale", "values")):
            largest = max(getattr(cache.layers[layer], part).abs().max().item() for cache in caches)
            torch.testing.assert_close(
                scales[f"model.layers.{layer}.self_attn.{name}"], largest / 448, atol=0, rtol=1e-5
            )
