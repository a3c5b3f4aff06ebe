"""The driver's side of sampling, for a policy's own workers and for a separate generator's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from keelrl.config import GenerationConfig
from keelrl.data import BatchedDataDict, GenerationOutputSpec
from keelrl.toolkit.generation.requests import assemble, deal_requests, make_requests, pad_id
from keelrl.toolkit.hf.pretrained import Pretrained


@attrs.frozen
class GenerationDriver:
    pretrained: Pretrained
    tokenizer: Any
    replica_of_rank: Sequence[int]

    def generate(
        self,
        call: Callable[[Sequence[Mapping[str, Any]]], list[Any]],
        prompts: BatchedDataDict[Any],
        options: GenerationConfig,
        greedy: bool,
    ) -> BatchedDataDict[GenerationOutputSpec]:
        """Deal rows to replicas. `call` samples on every rank, and a replica's first answer is believed."""
        requests = make_requests(prompts, options, self.pretrained.max_length)
        shares = deal_requests(requests, max(self.replica_of_rank) + 1)
        work = [{"requests": [requests[row] for row in rows], "options": options, "greedy": greedy} for rows in shares]
        by_row: dict[int, Any] = {}
        for replica, answer in zip(self.replica_of_rank, call([work[at] for at in self.replica_of_rank]), strict=True):
            by_row = dict(zip(shares[replica], answer or (), strict=False)) | by_row
        responses = [by_row[row] for row in range(len(requests))]
        return assemble(requests, responses, pad_id(self.tokenizer, self.pretrained))
