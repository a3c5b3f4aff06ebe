"""`submit` of a generator that was written with `generate` alone."""

import threading
from concurrent.futures import wait

import pytest
import torch

from keelrl import BatchedDataDict, ConfigError, DataError, GenerationInterface


class Counter(GenerationInterface):
    """Counts on from the last token, for three tokens. Its first call waits to be let go."""

    def __init__(self):
        self.batches, self.entered, self.go = [], threading.Event(), threading.Event()

    def generate(self, data, greedy=False):
        self.entered.set()
        assert self.go.wait(60)
        rows = [ids[:length].tolist() for ids, length in zip(data["input_ids"], data["input_lengths"], strict=True)]
        if any(99 in row for row in rows):
            raise DataError("99 is no token.")
        self.batches.append(rows)
        ids = BatchedDataDict.from_sequences([*row, *range(row[-1] + 1, row[-1] + 4)] for row in rows)["input_ids"]
        lengths = torch.full((len(rows),), 3)
        return {"output_ids": ids, "logprobs": -ids / 2, "generation_lengths": lengths, "truncated": lengths < 0}

    def shutdown(self):
        return True


def test_what_arrives_during_a_call_is_one_batch_without_the_cancelled():
    generator, pieces = Counter(), []
    generator.submit([1])
    assert generator.entered.wait(60)
    whole, cancelled = generator.submit([7, 2], on_tokens=pieces.append), generator.submit([3])
    cut = generator.submit([10], max_new_tokens=2)
    assert cancelled.cancel()
    generator.go.set()
    assert not wait([whole, cancelled, cut], 60).not_done
    assert generator.batches == [[[1]], [[7, 2], [10]]]
    done = whole.result()
    assert (done.token_ids, done.logprobs, done.truncated) == ([3, 4, 5], [-1.5, -2, -2.5], False)
    assert pieces == [done]
    assert (cut.result().token_ids, cut.result().truncated) == ([11, 12], True)


def test_a_bad_prompt_fails_alone():
    generator = Counter()
    good, bad = [generator.submit(prompt) for prompt in ([1], [2], [99])][1:]
    generator.go.set()
    assert good.result(60).token_ids == [3, 4, 5]
    assert isinstance(bad.exception(60), DataError)


def test_what_generate_cannot_do_is_refused_by_name():
    with pytest.raises(ConfigError, match="temperature, top_logprobs"):
        Counter().submit([1], temperature=0.5, top_logprobs=2)
    for prompt, seed in [([], 0), ("text", 0), ([[1, 2]], 0), ([1.5], 0), ([1], -1)]:
        with pytest.raises(DataError):
            Counter().submit(prompt, seed)
