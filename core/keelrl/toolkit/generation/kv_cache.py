"""Keys and values for decoding, each held once: a prefix that all prompts share, each prompt, and each row's own."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache

import attrs
import numpy as np
import torch
from torch import Tensor

from keelrl.toolkit.attention.tree import Attention, AttentionOptions, Reach, TreeAttention
from keelrl.toolkit.packing.pack import Pack
from keelrl.toolkit.packing.planner import Row

# The room for each row's own tokens starts at this many and doubles, so a generous `max_new_tokens` costs nothing.
_FIRST_CAPACITY = 64
_NEVER_REACHED = 1 << 40


@attrs.define
class _Layer:
    """Pairs of keys and values, each `[owners, H_kv, positions, D]`."""

    prefix: list[Tensor]
    prompts: list[Tensor]
    own: list[Tensor] = attrs.field(factory=list)


class KVCache:
    """Row `i` continues prompt `prompt_of[i]`. Layers are told apart by the order of their calls."""

    def __init__(self, prefix_length: int, prompt_lengths: Row, prompt_of: Row, device: torch.device) -> None:
        self._prefix_length, self._prompt_lengths, self._device = prefix_length, prompt_lengths, device
        self._longest = int(prompt_lengths.max())
        self._layers: list[_Layer] = []
        self._steps = 0
        self._arrange(prompt_of)

    def prefill(self, pack: Pack, prompts: Sequence[int]) -> Attention:
        """Return an attention for a pack of these prompts that fills the cache. The first pack includes the prefix."""
        tree, calls = TreeAttention(pack, self._device), itertools.count()
        paths = [branch.path[self._prefix_length :] for branch in pack.branches]
        tokens = self._on_device(np.concatenate(paths))
        owners = self._on_device(np.repeat(prompts, [len(path) for path in paths]))
        places = self._on_device(np.concatenate([np.arange(len(path)) for path in paths]))

        def attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            parts = [key.to(value.dtype), value]
            if (index := next(calls)) == len(self._layers):
                self._layers.append(self._new_layer(parts))
            layer = self._layers[index]
            for held, part in zip(layer.prompts, parts, strict=True):
                held[owners, :, places] = part[tokens]
            if pack.shared_prefix:
                parts = [
                    torch.cat([held[0].transpose(0, 1), new]) for held, new in zip(layer.prefix, parts, strict=True)
                ]
            return tree(query, parts[0], parts[1], options)

        return attention

    def advance(self) -> tuple[Tensor, Attention]:
        """Return the positions of one more token in each row, and the attention for those tokens."""
        self._steps += 1
        own = self._first_own_position + torch.arange(self._steps, device=self._device)
        layers = iter(self._layers)

        @cache
        def mask(reach: Reach) -> Tensor:
            visible = reach.visible(own[:, -1:], torch.cat([self._prompt_positions, own], 1))
            return torch.where(visible, 0.0, -torch.inf)[:, None, None]

        def attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            layer = next(layers)
            levels = [(self._by_prefix, layer.prefix)] if self._prefix_length else []
            levels += [(self._by_prompt, layer.prompts), (torch.matmul, self._append(layer, key, value))]
            return _attend(query.to(value.dtype), levels, mask(options.reach), options)

        return own[:, -1], attention

    def keep(self, rows: Row) -> None:
        """Go on with only these rows, in this order."""
        moved = np.flatnonzero(rows != np.arange(len(rows)))
        to, source = self._on_device(moved), self._on_device(rows[moved])
        for layer in self._layers:
            for held in layer.own:
                held[to] = held[source]
            layer.own = [held[: len(rows)] for held in layer.own]

        prompt_of = self._prompt_of[rows]
        live, renumbered = np.unique(prompt_of, return_inverse=True)
        if 2 * len(live) <= len(self._prompt_lengths):
            kept = self._on_device(live)
            for layer in self._layers:
                layer.prompts = [held[kept] for held in layer.prompts]
            self._prompt_lengths, prompt_of = self._prompt_lengths[live], renumbered
        self._arrange(prompt_of)

    def _on_device(self, indices: Row) -> Tensor:
        return torch.from_numpy(indices).to(self._device)

    def _new_layer(self, parts: list[Tensor]) -> _Layer:
        count, width = len(self._prompt_lengths), self._longest - self._prefix_length
        return _Layer(
            [
                part[None, : self._prefix_length].transpose(1, 2).clone(memory_format=torch.contiguous_format)
                for part in parts
            ],
            [part.new_zeros(count, part.shape[1], width, part.shape[2]) for part in parts],
        )

    def _arrange(self, prompt_of: Row) -> None:
        self._prompt_of = prompt_of
        self._by_prefix = _matmul_by_owner(np.zeros_like(prompt_of), 1, self._device)
        self._by_prompt = _matmul_by_owner(prompt_of, len(self._prompt_lengths), self._device)
        self._first_own_position = self._on_device(self._prompt_lengths[prompt_of, None])
        positions = torch.arange(self._longest, device=self._device)
        self._prompt_positions = positions.where(positions < self._first_own_position, _NEVER_REACHED)

    def _append(self, layer: _Layer, key: Tensor, value: Tensor) -> list[Tensor]:
        if not layer.own:
            layer.own = [value.new_empty(*part.shape[:2], _FIRST_CAPACITY, part.shape[2]) for part in (key, value)]
        elif self._steps > layer.own[0].shape[2]:
            layer.own = [torch.cat([held, torch.empty_like(held)], 2) for held in layer.own]
        for held, part in zip(layer.own, (key, value), strict=True):
            held[:, :, self._steps - 1] = part
        return [held[:, :, : self._steps] for held in layer.own]


_Matmul = Callable[[Tensor, Tensor], Tensor]
"""Multiplies each row's `[H_kv, heads of each, X]` by its owner's `[H_kv, X, Y]`."""


def _attend(
    query: Tensor, levels: list[tuple[_Matmul, list[Tensor]]], mask: Tensor, options: AttentionOptions
) -> Tensor:
    """Take one softmax over the keys of all levels."""
    grouped = query.unflatten(1, (levels[0][1][0].shape[1], -1))
    products = [matmul(grouped, keys.mT) for matmul, (keys, _) in levels]
    weights = options.weights(torch.cat(products, -1)[..., None, :], query.shape[-1], mask[..., None, :])[..., 0, :]
    shares = weights.split([each.shape[-1] for each in products], -1)
    first, *others = (matmul(share, values) for share, (matmul, (_, values)) in zip(shares, levels, strict=True))
    return sum(others, first).flatten(1, 2)


def _matmul_by_owner(owner_of: Row, owners: int, device: torch.device) -> _Matmul:
    """Give each row a seat beside its owner, so that one matmul serves all the rows of an owner."""
    order = np.argsort(owner_of, kind="stable")
    seat = np.empty_like(order)
    seat[order] = np.arange(len(order)) - np.searchsorted(owner_of[order], owner_of[order])
    row_at = np.zeros((owners, seat.max() + 1), np.int64)
    row_at[owner_of, seat] = np.arange(len(order))
    if np.array_equal(row_at.ravel(), np.arange(len(order))):
        return lambda rows, shared: _seated_matmul(rows.unflatten(0, (owners, -1)), shared).flatten(0, 1)
    seated, owner_index, seat_index = (torch.from_numpy(each).to(device) for each in (row_at, owner_of, seat))
    return lambda rows, shared: _seated_matmul(rows[seated], shared)[owner_index, seat_index]


def _seated_matmul(seated: Tensor, shared: Tensor) -> Tensor:
    product = seated.transpose(1, 2).flatten(2, 3) @ shared
    by_seat: Tensor = product.unflatten(2, (seated.shape[1], -1))
    return by_seat.transpose(1, 2)
