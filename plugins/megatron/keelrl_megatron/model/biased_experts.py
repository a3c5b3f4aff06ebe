"""gpt-oss's experts."""

from typing import Any

import torch
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor


class BiasedExperts(SequentialMLP):  # type: ignore[misc]
    """Experts with biases and a clamped SwiGLU, whose gate and up features alternate as they do in the files.

    Megatron cannot split an expert that has biases, so each tensor-parallel rank runs whole ones on its own tokens.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for parameter in self.parameters():
            # Their gradients are summed over all ranks that hold the same experts, and only there. Megatron sees to
            # that only under expert parallelism.
            vars(parameter).update(allreduce=False, sequence_parallel=False)

    def forward(self, states: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        limit, outputs = self.config.activation_func_clamp_value, []
        for expert, tokens in zip(self.local_experts, states.split_with_sizes(tokens_per_expert.tolist()), strict=True):
            both = torch.add(*expert.linear_fc1(tokens))
            gate, up = both[:, 0::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
            outputs.append(torch.add(*expert.linear_fc2(gate * torch.sigmoid(1.702 * gate) * (up + 1))))
        return (torch.cat(outputs) * weights[:, None]).to(states.dtype), None
