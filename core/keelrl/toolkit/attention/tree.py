"""Attention over a pack: each branch's own tokens attend to the whole of their row, and to nothing else."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Protocol

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from keelrl.compat import renamed_members
from keelrl.device import is_accelerator
from keelrl.toolkit.attention import varlen
from keelrl.toolkit.attention.prefix_keys import PrefixKeys
from keelrl.toolkit.attention.recurrence import Scan, ScanPlan, runs_of
from keelrl.toolkit.cpu.attention import Node, attend_by_node, can_attend_by_node, nodes_of
from keelrl.toolkit.cpu.tuning import tunes_for_cpu
from keelrl.toolkit.packing.pack import Branch, Pack
from keelrl.toolkit.packing.planner import Row

# Most kernels need a copy of a prefix's keys for each branch. Past this many, the backward pass makes them again.
_KEY_COPIES_KEPT = 8
_TOKENS_PER_CALL = 8

Observer = Callable[[int, Tensor, Tensor, Tensor], None]
"""Is shown a layer's number, and its queries, keys and values."""


@attrs.frozen
class Reach:
    """Which earlier positions a query sees: all, the last `window` with its own, or those of its `chunk`."""

    window: int | None = None
    chunk: int | None = None

    def covers(self, length: int) -> bool:
        """Say whether this is plain causal attention for a row of `length`."""
        return length <= min(self.window or length, self.chunk or length)

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Compare positions, with broadcasting."""
        seen = keys <= queries
        if self.window:
            seen &= keys > queries - self.window
        if self.chunk:
            seen &= keys // self.chunk == queries // self.chunk
        return seen


@attrs.frozen(kw_only=True, eq=False)
class AttentionOptions:
    """What one layer's attention does beyond softmax(q k) v."""

    layer: int = 0
    scale: float | None = None
    reach: Reach = Reach()
    softcap: float | None = None
    sinks: Tensor | None = None
    """[H]: a logit for each head that takes part in the softmax and has no value."""

    def weights(self, products: Tensor, head_dim: int, mask: Tensor) -> Tensor:
        """Turn `[B, H_kv, heads of each, queries, keys]` products into attention weights. `mask` is 0 or -inf."""
        scale = self.scale or head_dim**-0.5
        if self.softcap:
            scores = torch.tanh(products.float() * (scale / self.softcap)) * self.softcap + mask
        else:
            scores = torch.add(mask, products, alpha=scale)
        if self.sinks is None:
            return scores.softmax(-1).to(products.dtype)
        sinks = self.sinks.view(*scores.shape[1:3], 1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1].to(products.dtype)


class Attention(Protocol):
    """Maps `query [T, H, D]`, `key [T, H_kv, D]` and `value [T, H_kv, D_v]` to `[T, H, D_v]`."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, /) -> Tensor: ...


@renamed_members
class TreeAttention:
    """The `Attention` of one pack: by a fused kernel where one serves, else as a few batches of SDPA.

    If the pack has a prefix, `prefix_keys` holds its keys and values, or else the caller puts them in front of the
    pack's own. If the pack is a prefix, they are left in `prefix_keys`.
    """

    def __init__(
        self, pack: Pack, device: torch.device, observe: Observer | None = None, prefix_keys: PrefixKeys | None = None
    ) -> None:
        self._pack, self._device, self._observe, self._prefix_keys = pack, device, observe, prefix_keys
        row_lengths = [end for _, end in pack.spans()]
        self._longest = max(row_lengths)
        self._copies_many_keys = sum(row_lengths) > _KEY_COPIES_KEPT * (pack.prefix_length + len(pack))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, /) -> Tensor:
        if self._observe:
            self._observe(options.layer, query, key, value)
        query, key = query.to(value.dtype), key.to(value.dtype)
        if self._prefix_keys and self._pack.shared_prefix:
            key, value = self._prefix_keys.before(options.layer, key, value)
        elif self._prefix_keys:
            self._prefix_keys.keep(options.layer, key, value)

        plain = not (options.softcap or options.reach.chunk) and options.sinks is None and key.shape == value.shape
        attend: Callable[[Tensor, Tensor, Tensor], Tensor]
        if plain and (kernel := varlen.fused_kernel(value.device, value.dtype, value.shape[-1])):
            attend = partial(self._varlen.attend, kernel, scale=options.scale, window=options.reach.window)
        elif plain and options.reach.covers(self._longest) and self._nodes:
            return attend_by_node(self._nodes, query, key, value, options.scale)
        else:
            attend = partial(self._batched.attend, options=options)
        if self._copies_many_keys and torch.is_grad_enabled():
            attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
        return attend(query, key, value)

    def recur(self, scan: Scan, /) -> Tensor:
        """Run a hybrid model's recurrence along each row, from the prefix's state if the pack has a prefix."""
        prefix = self._prefix_keys
        if prefix is None or self._pack.shared_prefix:
            return self._scans(scan, prefix and prefix.state(scan.key))[0]
        output, (state,) = self._scans(scan, None, wanted=[0])
        prefix.keep_state(scan.key, state[None])
        return output

    @cached_property
    def _scans(self) -> ScanPlan:
        return ScanPlan(runs_of(self._pack), int(self._pack.shared_prefix is not None), len(self._pack), self._device)

    @cached_property
    def _varlen(self) -> varlen.VarlenBatch:
        return varlen.VarlenBatch(self._pack, self._device)

    @cached_property
    def _nodes(self) -> list[Node]:
        """The tree's nodes, if a call for each would pay."""
        nodes = nodes_of(self._pack) if tunes_for_cpu() and can_attend_by_node() else []
        return nodes if len(nodes) * _TOKENS_PER_CALL <= len(self._pack) else []

    @cached_property
    def _batched(self) -> "_PaddedBatches":
        return _PaddedBatches(self._pack, self._device)


class _PaddedBatches:
    """Branches of like size run as one padded batch, so no mask spans the whole pack."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        alike = defaultdict(list)
        for branch in pack.growing_branches():
            first = _first_query(branch)
            alike[first == 0, _size_class(len(branch.path) - first), _size_class(len(branch.path))].append(branch)
        self._buckets = [_Bucket(branches, device) for branches in alike.values()]

        query_index = np.concatenate([bucket.query_index.ravel() for bucket in self._buckets])
        key_index = np.concatenate([bucket.key_index.ravel() for bucket in self._buckets])
        own = np.flatnonzero(np.concatenate([bucket.is_own.ravel() for bucket in self._buckets]))
        self._query_index = torch.from_numpy(query_index).to(device)
        self._key_index = torch.from_numpy(key_index + pack.prefix_length).to(device)
        self._output_index = torch.from_numpy(own[np.argsort(query_index[own])]).to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        query_counts = [bucket.query_index.size for bucket in self._buckets]
        key_counts = [bucket.key_index.size for bucket in self._buckets]
        queries = query.index_select(0, self._query_index).split(query_counts)
        keys = varlen.copy_rows(key, self._key_index).split(key_counts)
        values = varlen.copy_rows(value, self._key_index).split(key_counts)
        outputs = [bucket.attend(queries[i], keys[i], values[i], options) for i, bucket in enumerate(self._buckets)]
        return torch.cat(outputs).index_select(0, self._output_index)


def _first_query(branch: Branch) -> int:
    """Where little is shared, the whole row is queried: a causal kernel then skips more than is repeated."""
    has_every_query = branch.path[0] >= 0
    return 0 if has_every_query and 4 * branch.shared < len(branch.path) else branch.shared


def _size_class(length: int) -> int:
    return math.ceil(math.log(max(length, 32), 1.5))


def _padded(rows: Sequence[Row]) -> Row:
    """Stack rows, repeating the last entry of each, so that padding is a harmless copy of a real token."""
    width = max(map(len, rows))
    return np.stack([np.pad(row, (0, width - len(row)), mode="edge") for row in rows])


class _Bucket:
    def __init__(self, branches: list[Branch], device: torch.device) -> None:
        firsts = np.array([_first_query(branch) for branch in branches])
        lengths = np.array([len(branch.path) for branch in branches])
        self.key_index = _padded([branch.path for branch in branches])
        self.query_index = _padded([branch.path[first:] for branch, first in zip(branches, firsts, strict=True)])
        positions = firsts[:, None] + np.arange(self.query_index.shape[1])
        self.is_own = (positions >= [[branch.shared] for branch in branches]) & (positions < lengths[:, None])
        self._whole_rows = not firsts.any()
        self._positions = torch.from_numpy(np.minimum(positions, lengths[:, None] - 1)).to(device)
        self._masks: dict[Reach, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        count, key_length = self.key_index.shape
        query, key, value = (part.unflatten(0, (count, -1)).transpose(1, 2) for part in (query, key, value))
        if options.softcap or options.sinks is not None:
            output = self._attend_explicitly(query, key, value, options)
        else:
            causal = self._whole_rows and options.reach.covers(key_length)
            # CUDA's kernel for masks and for float32 has no grouped-query form.
            if is_accelerator(query) and (not causal or query.dtype == torch.float32):
                key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
            mask = None if causal else self._mask(options.reach)
            output = scaled_dot_product_attention(
                query, key, value, mask, is_causal=causal, scale=options.scale, enable_gqa=True
            )
        return output.transpose(1, 2).flatten(0, 1)

    def _attend_explicitly(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        grouped = query.unflatten(1, (key.shape[1], -1))
        mask = torch.where(self._mask(options.reach)[:, :, None], 0.0, -torch.inf)
        weights = options.weights(grouped @ key[:, :, None].mT, query.shape[-1], mask)
        return (weights @ value[:, :, None]).flatten(1, 2)

    def _mask(self, reach: Reach) -> Tensor:
        if reach not in self._masks:
            keys = torch.arange(self.key_index.shape[1], device=self._positions.device)
            self._masks[reach] = reach.visible(self._positions[:, None, :, None], keys)
        return self._masks[reach]
