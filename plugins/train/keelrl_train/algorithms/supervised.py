"""SFT and DPO: learning from completions that the data gives."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from keelrl import BatchedDataDict, ConfigError, DataError, LossFunction, Policy
from keelrl_train.algorithms.base import (
    Algorithm,
    Inputs,
    Preview,
    StepReport,
    as_batch,
    held_out_report,
    update,
    with_loss_metrics,
)
from keelrl_train.algorithms.joints import UserLoss
from keelrl_train.algorithms.losses import DpoLoss, SftLoss
from keelrl_train.data.dataset import Examples, Row, Split, cell, require_length
from keelrl_train.data.rendering import Tokens, as_messages, shared_length
from keelrl_train.deadlines import STOP
from keelrl_train.rollout.measuring import ROWS_AT_ONCE
from keelrl_train.timing import Stopwatch

Example = tuple[Tokens, ...]
Encoder = Callable[[Row], Example]


class Supervised(Algorithm):
    """An example is a few rows of tokens. A `reward`, if the run has one, scores held-out generations."""

    joints = ("loss",)
    loss: LossFunction
    row_names: tuple[str, ...]

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.renderer = inputs.renderer
        if self.config.loss is not None:
            self.loss = UserLoss(self.config.loss, temperature=1.0)
            self.needs_reference |= getattr(self.loss, "needs_reference", False)
        self.updates_per_step = self.optimizer_steps_for(self.config.prompts_per_step * len(self.row_names))
        self.examples = self._examples(inputs.train)
        self.held_out = self._examples(inputs.held_out) if inputs.held_out else None
        is_scored = self.config.reward or self.config.is_multi_turn
        self.held_out_task = inputs.task(inputs.held_out) if inputs.held_out and is_scored else None

    @abstractmethod
    def encoder(self, split: Split) -> Encoder:
        """Work out the layout of a split from its columns, and return what encodes its rows."""

    @abstractmethod
    def batch(self, policy: Policy, examples: Sequence[Example], clock: Stopwatch) -> BatchedDataDict[Any]:
        """Return what the loss reads, but for the reference's logprobs."""

    @abstractmethod
    def weight(self, batch: BatchedDataDict[Any]) -> int:
        """Count what the loss of a batch is a mean over."""

    def step(self, policy: Policy, step: int, clock: Stopwatch) -> StepReport:
        with clock.phase("data"):
            examples, skipped = self.draw(self.examples)
        batch = self._full_batch(policy, examples, clock)
        with clock.phase("train"):
            metrics, sums = update(policy, batch, self.loss)
        metrics |= {"response_length": int(batch["token_mask"].sum()) / batch.size, "skipped_rows": skipped}
        return StepReport(with_loss_metrics(metrics, sums, self.updates_per_step))

    def evaluate(self, policy: Policy) -> StepReport:
        if self.held_out is None:
            return StepReport()
        totals: Counter[str] = Counter()
        whole = evaluated = 0
        for examples in self.held_out.chunks(ROWS_AT_ONCE):
            STOP.check()
            batch = self._full_batch(policy, examples, Stopwatch())
            result, weight = policy.train(batch, self.loss, eval_mode=True, gbs=batch.size), self.weight(batch)
            means = {**result["all_mb_metrics"], "loss": result["loss"].tolist()}
            totals.update({name: weight * sum(shares) for name, shares in means.items()})
            whole, evaluated = whole + weight, evaluated + len(examples)
        metrics = {f"eval_{name}": total / whole for name, total in totals.items()}
        metrics["eval_skipped_rows"] = len(self.held_out) - evaluated
        return held_out_report(policy, self.held_out_task, self.config) + StepReport(metrics)

    def example_rows(self) -> Iterator[list[int]]:
        return (row.ids for (example,) in self.examples.chunks(1) for row in example)

    def preview(self) -> Preview:
        rows = dict(zip(self.row_names, next(self.examples.chunks(1))[0], strict=True))
        return Preview(rows, self.held_out_task.trial() if self.held_out_task else None)

    def _full_batch(self, policy: Policy, examples: Sequence[Example], clock: Stopwatch) -> BatchedDataDict[Any]:
        batch = self.batch(policy, examples, clock)
        if self.needs_reference:
            temperature = None if self.config.policy.generation.temperature == 1 else 1.0
            with clock.phase("reference"):
                batch["reference_logprobs"] = policy.get_scored_logprobs(batch, reference=True, temperature=temperature)
        return batch

    def _examples(self, split: Split) -> Examples[Example]:
        return Examples(split, partial(self._checked, self.encoder(split)), self.config.data)

    def _checked(self, encode: Encoder, row: Row) -> Example:
        example = encode(row)
        for tokens in example:
            require_length(tokens.ids, self.inputs.pretrained.max_length, "the row")
            if not any(tokens.scored):
                raise DataError("the row has nothing for the assistant to learn")
        return example

    def _completed(self, row: Row, prompt_key: str, completion_key: str) -> Tokens:
        completion = cell(row, completion_key)
        completion = str(completion) if isinstance(completion, int | float) else completion
        return self.renderer.completed(self.renderer.prepare(cell(row, prompt_key)), completion, row.get("tools"))


class Sft(Supervised):
    """Learns `messages`, a prompt with its `completion` or answer, or plain `text`."""

    loss = SftLoss()
    row_names = ("example",)

    def encoder(self, split: Split) -> Encoder:
        data, renderer = self.config.data, self.renderer
        if messages := split.find("messages"):
            return lambda row: (renderer.conversation(self._prepared(cell(row, messages)), row.get("tools")),)
        if not split.find(data.prompt_key) and (text := split.find("text")):
            return lambda row: (renderer.completed("", cell(row, text)),)
        advice = "SFT reads `messages`, or `text`, or data.prompt_key with `completion` or data.answer_key."
        prompt_key = split.column(data.prompt_key, advice)
        completion_key = split.find("completion") or split.column(data.answer_key, advice)
        return lambda row: (self._completed(row, prompt_key, completion_key),)

    def batch(self, policy: Policy, examples: Sequence[Example], clock: Stopwatch) -> BatchedDataDict[Any]:
        return as_batch([tokens for (tokens,) in examples])

    def weight(self, batch: BatchedDataDict[Any]) -> int:
        return int(batch["token_mask"].sum())

    def _prepared(self, messages: Any) -> Any:
        return self.renderer.prepare(as_messages(messages, "user"))


class Dpo(Supervised):
    """Learns to prefer `chosen` to `rejected`. Their prompt is a shared prefix, so it is computed once."""

    needs_reference = True
    row_names = ("chosen", "rejected")

    def __init__(self, inputs: Inputs) -> None:
        if (inputs.config.policy.train_global_batch_size or 0) % 2:
            raise ConfigError("policy.train_global_batch_size must be even for DPO, where a pair is two rows.")
        self.loss = DpoLoss(inputs.config.dpo.beta)
        super().__init__(inputs)

    def encoder(self, split: Split) -> Encoder:
        keys = [split.column(name, "DPO reads `chosen` and `rejected`.") for name in self.row_names]
        prompt_key = self.config.data.prompt_key
        if prompt_key != "prompt" or split.find(prompt_key):
            prompt_key = split.column(prompt_key, "It is data.prompt_key.")

        def encode(row: Row) -> Example:
            pair = [cell(row, key) for key in keys]
            if row.get(prompt_key) is None or all(map(_has_own_prompt, pair)):
                return self._from_whole_texts(pair, row)
            return tuple(self._completed(row, prompt_key, key) for key in keys)

        return encode

    def batch(self, policy: Policy, examples: Sequence[Example], clock: Stopwatch) -> BatchedDataDict[Any]:
        batch = as_batch([tokens for pair in examples for tokens in pair])
        batch["unit_id"], batch["chosen"] = torch.arange(batch.size) // 2, torch.arange(batch.size) % 2 == 0
        return batch

    def weight(self, batch: BatchedDataDict[Any]) -> int:
        return batch.size

    def _from_whole_texts(self, pair: Sequence[Any], row: Row) -> Example:
        """Encode a pair whose prompt is whatever both begin with."""
        if all(isinstance(text, str) for text in pair):
            if not shared_length(*pair):
                raise DataError("the row has no prompt, and its two texts do not begin alike. Set data.prompt_key")
            rows = [self.renderer.completed("", text).ids for text in pair]
            start = min(shared_length(*rows), *(len(ids) - 1 for ids in rows))
            return tuple(Tokens.scored_from(start, ids) for ids in rows)
        chats: list[Any] = [self.renderer.prepare(as_messages(messages, "assistant")) for messages in pair]
        start = min(shared_length(*chats), *(len(chat) - 1 for chat in chats))
        return tuple(self.renderer.conversation(chat, row.get("tools"), start) for chat in chats)


def _has_own_prompt(completion: Any) -> bool:
    return isinstance(completion, list) and as_messages(completion, "")[0]["role"] in ("system", "user")
