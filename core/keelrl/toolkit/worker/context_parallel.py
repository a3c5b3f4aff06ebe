"""Context parallelism: each rank holds a run of a pack's tokens, and attends over all of them for some heads."""

import attrs
import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from keelrl.compat import renamed_members
from keelrl.toolkit.attention.prefix_keys import PrefixKeys
from keelrl.toolkit.attention.tree import AttentionOptions, Observer, TreeAttention
from keelrl.toolkit.packing.pack import Pack
from keelrl.toolkit.parallel.collectives import exchange, sum_outputs
from keelrl.toolkit.worker.logprobs import Scores


@renamed_members
class PackPart:
    """This rank's part of a pack: all of it if `group` is None. It is also the `Attention` for those tokens.

    Each rank's gradients cover only its own tokens, so a backend sums them over the group, as over replicas.
    """

    def __init__(
        self,
        pack: Pack,
        device: torch.device,
        group: ProcessGroup | None = None,
        multiple: int = 1,
        observe: Observer | None = None,
        prefix_keys: PrefixKeys | None = None,
    ) -> None:
        """`multiple` is what the number of tokens on this rank must be a multiple of."""
        self._group = group if group is not None and group.size() > 1 else None
        rank, size = (self._group.rank(), self._group.size()) if self._group else (0, 1)
        observe = observe and _without_filler(observe, len(pack))
        pack = pack.padded_to_multiple(size * multiple)
        start, end = rank * len(pack) // size, (rank + 1) * len(pack) // size
        self.tokens = pack.tokens[start:end].to(device)
        self.positions = pack.positions[start:end].to(device)

        first, last = torch.searchsorted(pack.targets.sources, torch.tensor([start, end])).tolist()
        run, self.targets = pack.targets.from_sources(first, last)
        self.sources = (self.targets.sources - start).to(device)
        """The indices into `tokens` whose hidden states score `targets`."""
        self._targets_around = (run.start, len(pack.targets.ids) - run.stop)
        self._attention = TreeAttention(pack, device, observe, prefix_keys)

    def all_scores(self, own: Scores) -> Scores:
        """Turn the scores of this rank's `targets` into those of the whole pack."""
        if self._group is None:
            return own
        logprobs = sum_outputs(pad(own.logprobs, self._targets_around), self._group)
        if own.entropy is None:
            return Scores(logprobs)
        return Scores(logprobs, sum_outputs(pad(own.entropy, self._targets_around), self._group))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, /) -> Tensor:
        group = self._group
        if group is None:
            return self._attention(query, key, value, options)
        heads, size = query.shape[1], group.size()
        if key.shape[1] % size:
            key, value = (part.repeat_interleave(heads // part.shape[1], 1) for part in (key, value))
        if options.sinks is not None:
            options = attrs.evolve(options, sinks=pad(options.sinks, (0, -heads % size)).chunk(size)[group.rank()])

        def all_tokens_of_own_heads(part: Tensor) -> Tensor:
            by_rank = pad(part, (0, 0, 0, -part.shape[1] % size)).unflatten(1, (size, -1)).transpose(0, 1)
            return exchange(by_rank, group).flatten(0, 1)

        query, key, value = map(all_tokens_of_own_heads, (query, key, value))
        output = self._attention(query, key, value, options)
        return exchange(output.unflatten(0, (size, -1)), group).transpose(0, 1).flatten(1, 2)[:, :heads]


def _without_filler(observe: Observer, count: int) -> Observer:
    return lambda layer, query, key, value: observe(layer, query[:count], key[:count], value[:count])
