"""What a driver of episodes works with, and the driver that takes their turns all together, in one batch."""

import types
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, Self, TypeVar

import attrs
import torch

from keelrl import BatchedDataDict, Completion, Policy
from keelrl_train.deadlines import interruptible
from keelrl_train.rollout.calls import Caller
from keelrl_train.rollout.play import Play
from keelrl_train.timing import Stopwatch

Generate = Callable[[Mapping[str, Any]], Mapping[str, Any]]
Submit = Callable[..., Future[Completion]]
T = TypeVar("T")


@attrs.frozen
class Sampler:
    """A policy's `generate` and `submit`, with the keywords that every request shares."""

    generate: Generate
    submit: Submit

    @classmethod
    def of(cls, policy: Policy, **keywords: Any) -> Self:
        return cls(partial(policy.generate, **keywords), partial(policy.submit, **keywords))


def at_once(coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of a coroutine that never suspends, as one does that awaits only a plain `Caller`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("The coroutine waits for something.")


async def play_in_lockstep(plays: Sequence[Play], generate: Generate, call: Caller, clock: Stopwatch) -> None:
    """Sample each turn of all episodes as one batch, and call their code in order, in this thread.

    It is run `at_once`, and steps the episodes by hand: with no event loop, a plain environment may start its own.
    """
    running = [play.run(_next_batch, call) for play in plays]
    replies: Sequence[Completion | None] = [None] * len(running)
    async with AsyncExitStack() as ending:
        for play, episode in zip(plays, running, strict=True):
            await ending.enter_async_context(call.closing(play.close))
            ending.callback(episode.close)
        while running:
            with clock.phase("reward"):
                requests = [_advance(episode, reply) for episode, reply in zip(running, replies, strict=True)]
            running = [episode for episode, request in zip(running, requests, strict=True) if request]
            with clock.phase("generate"):
                replies = _generate(generate, list(filter(None, requests))) if running else []


@types.coroutine
def _next_batch(ids: Sequence[int], seed: int) -> Generator[Any, Completion, Completion]:
    return (yield ids, seed)


def _advance(episode: Coroutine[Any, Any, None], reply: Completion | None) -> Any:
    """Run an episode up to its next request, or to its end and None."""
    with suppress(StopIteration):
        return episode.send(reply)


def _generate(generate: Generate, requests: Sequence[tuple[Sequence[int], int]]) -> list[Completion]:
    batch: BatchedDataDict[Any] = BatchedDataDict.from_sequences(ids for ids, _ in requests)
    batch["seeds"] = torch.tensor([seed for _, seed in requests])
    output, replies = interruptible(partial(generate, batch)), []
    for row, (ids, _) in enumerate(requests):
        reply = slice(len(ids), int(output["unpadded_sequence_lengths"][row]))
        tokens, logprobs = output["output_ids"][row, reply].tolist(), output["logprobs"][row, reply].tolist()
        replies.append(Completion(token_ids=tokens, logprobs=logprobs, truncated=bool(output["truncated"][row])))
    return replies
