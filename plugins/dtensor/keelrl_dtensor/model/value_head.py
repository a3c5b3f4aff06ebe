"""One number for each token, in place of a language model's logits."""

import torch
from torch import Tensor, nn


class ValueHead(nn.Linear):
    """Every tensor-parallel rank holds it whole. Its weight has no memory yet."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size, 1, bias=False, device="meta")

    def forward(self, input: Tensor) -> Tensor:
        # Advantages are differences of values, of which bfloat16 would leave little.
        with torch.autocast(input.device.type, enabled=False):
            return nn.functional.linear(input.float(), self.weight.float())
