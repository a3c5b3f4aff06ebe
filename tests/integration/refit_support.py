"""Checks that hold for any policy with any separate generator."""

import copy

import torch

from keelrl import BatchedDataDict
from keelrl.testing.batches import MixedLoss, branching_batch

VOCABULARY = 101
TRAINING = {"optimizer": {"name": "sgd", "lr": 0.3}, "init_reference_model": False}


def prompts(lengths=(5, 1, 9, 5, 150), seed=0):
    """The longest is over one of vLLM's cache blocks, which hold 128 tokens on a CPU."""
    generator = torch.Generator().manual_seed(seed)
    data = BatchedDataDict.from_sequences(torch.randint(3, VOCABULARY, (n,), generator=generator) for n in lengths)
    data["seeds"] = torch.arange(len(lengths)) + 2**62
    return data


def take_step(policy, oracle=None):
    data = branching_batch(VOCABULARY, seed=policy.weights_version)
    policy.train(data, MixedLoss())
    if oracle is not None:
        oracle.step(data, MixedLoss())


def as_batch(output):
    return {"input_ids": output["output_ids"], "input_lengths": output["unpadded_sequence_lengths"]}


def logprob_error(output, logprobs):
    """Return the largest difference between a generator's logprobs and another's, over the responses."""
    ends, positions = output["unpadded_sequence_lengths"][:, None], torch.arange(logprobs.shape[1])
    responses = (positions < ends) & (positions >= ends - output["generation_lengths"][:, None])
    assert responses.any()
    return (output["logprobs"] - logprobs * responses).abs().max().item()


def check_follows_training(policy, oracle, steps=2):
    """Each step changes the logprobs, and the generator then has those of plain transformers after the same steps."""
    before = policy.generate(prompts(), max_new_tokens=4)
    for _ in range(steps):
        take_step(policy, oracle)
        assert logprob_error(before, oracle.logprobs(as_batch(before))) > 0.01
        before = policy.generate(prompts(), max_new_tokens=4)
        assert logprob_error(before, oracle.logprobs(as_batch(before))) < 1e-4
        assert policy.generator.version == policy.weights_version
        assert logprob_error(before, policy.get_logprobs(as_batch(before))["logprobs"]) < 1e-4


def check_submit_equals_generate(policy):
    """Also what comes with the tokens: the pieces as they are reported, the likeliest others, and the next turn."""
    data, options = prompts(), {"max_new_tokens": 6, "temperature": 0.7}
    expected = policy.generate(data, **options)
    rows = [ids[:length].tolist() for ids, length in zip(data["input_ids"], data["input_lengths"], strict=True)]
    pieces = [[] for _ in rows]
    futures = [
        policy.submit(row, seed, top_logprobs=2, on_tokens=its_pieces.append, **options)
        for row, seed, its_pieces in zip(rows, data["seeds"].tolist(), pieces, strict=True)
    ]
    for index, future in enumerate(futures):
        done, response = future.result(300), slice(len(rows[index]), expected["unpadded_sequence_lengths"][index])
        assert done.token_ids == expected["output_ids"][index, response].tolist()
        assert done.token_ids == [token for piece in pieces[index] for token in piece.token_ids]
        torch.testing.assert_close(
            torch.tensor(done.logprobs), expected["logprobs"][index, response], atol=1e-4, rtol=0
        )
        assert done.truncated == expected["truncated"][index]
        assert done.weights_versions == [policy.weights_version] * len(done.token_ids)
        for logprob, likeliest in zip(done.logprobs, done.top_logprobs, strict=True):
            best, second = likeliest.values()
            assert best >= max(second, logprob)
    assert policy.submit([*rows[-1], *done.token_ids, 9], **options).result(300).cached_tokens >= 128


def check_goes_on_after_a_step(policy, oracle):
    """The step is taken from the callback of the first tokens, so the request is certain to be open."""
    before = copy.deepcopy(oracle)

    def step_once(piece):
        if piece.weights_versions[0] == first_version == policy.weights_version:
            take_step(policy, oracle)
            if policy.config.generation.backend:
                policy.refit()

    first_version, prompt = policy.weights_version, prompts()["input_ids"][-1, :130].tolist()
    count = 66  # More than one call to the workers can give.
    done = policy.submit(prompt, 3, on_tokens=step_once, max_new_tokens=count, stop_token_ids=()).result(300)
    old = done.weights_versions.count(first_version)
    assert 0 < old < count
    assert done.weights_versions == [first_version] * old + [first_version + 1] * (count - old)
    row = BatchedDataDict.from_sequences([prompt + done.token_ids])
    with_old, with_new = (each.logprobs(row)[0, len(prompt) :] for each in (before, oracle))
    expected = torch.cat([with_old[:old], with_new[old:]])
    torch.testing.assert_close(torch.tensor(done.logprobs), expected, atol=1e-4, rtol=0)


def check_a_small_cache_changes_no_token(policy):
    """For a layout of a tiny model of two layers, whose ranks must all preempt alike. Each replica gets some rows."""
    data, options = prompts((30, 17, 30, 5, 22, 9, 28, 12)), {"max_new_tokens": 20, "stop_token_ids": ()}
    expected = policy.generate(data, **options)["output_ids"]
    assert torch.equal(policy.generate(data, kv_cache_bytes=40_000, **options)["output_ids"], expected)
    done = policy.submit(data["input_ids"][0].tolist(), int(data["seeds"][0]), **options).result(300)
    assert done.token_ids == expected[0, 30:].tolist()
