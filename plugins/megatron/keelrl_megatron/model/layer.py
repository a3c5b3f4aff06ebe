"""A layer that runs as two functions of tensors, before attention and after it, wherever its modules allow.

Under `compile` each function is one graph, which all layers share. Megatron's own forward pass serves a layer whose
linears talk to other ranks, a mixture, latent attention, and any layer that a model transform has changed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from megatron.core import tensor_parallel
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from keelrl.toolkit.fusion import compiled, rms_norm
from keelrl_megatron.model.attention import GroupedAttention, Step, StepAttention
from keelrl_megatron.model.mixture import LocalMixture, only_sorts
from keelrl_megatron.model.parts import CompiledRMSNorm, GatedMLP, gate, is_plain_gate, turn
from keelrl_megatron.model.projection import Projection, is_changed, project, projection_of

_PLAIN = (nn.RMSNorm, CompiledRMSNorm, IdentityOp, GroupedAttention, StepAttention, GatedMLP)


class _Norm(NamedTuple):
    weight: Tensor
    eps: float


class PackedLayer(TransformerLayer):  # type: ignore[misc]
    mlp: Any

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        config = self.config
        # Megatron chooses an MLP's arguments by its exact class, so a spec cannot name a subclass.
        if type(self.mlp) is MLP and is_plain_gate(config):
            self.mlp.__class__ = GatedMLP
        elif type(self.mlp) is MoELayer and only_sorts(config):
            self.mlp.__class__ = LocalMixture
        for module in self.modules() if config.compiled else ():
            if type(module) is nn.RMSNorm:
                module.__class__ = CompiledRMSNorm
        unusual = config.attention_output_gate or config.fp32_residual_connection or config.hidden_dropout
        self._may_fuse = config.tensor_model_parallel_size == 1 and not unusual

    def forward(self, hidden_states: Tensor, *, packed_seq_params: Step, **others: Any) -> Any:
        if projections := self._projections():
            return self._in_two_halves(hidden_states.squeeze(1), packed_seq_params, *projections).unsqueeze(1), None
        return super().forward(hidden_states=hidden_states, packed_seq_params=packed_seq_params, **others)

    def _projections(self) -> list[Projection] | None:
        """Return the four linear layers as tensors, if none of this layer's modules needs to be called."""
        attention, mlp = self.self_attention, self.mlp
        if not (self._may_fuse and _is_plain(attention) and _is_plain(mlp)):
            return None
        norms = (self.input_layernorm, attention.q_layernorm, attention.k_layernorm, self.pre_mlp_layernorm)
        if not all(map(_is_plain, (*norms, attention.core_attention))):
            return None
        linears = (attention.linear_qkv, attention.linear_proj, mlp.linear_fc1, mlp.linear_fc2)
        projections = [projection for module in linears if (projection := projection_of(module))]
        return projections if len(projections) == len(linears) else None

    def _in_two_halves(
        self, hidden: Tensor, step: Step, qkv: Projection, output: Projection, up: Projection, down: Projection
    ) -> Tensor:
        config, attention = self.config, self.self_attention
        heads = compiled(_before_attention, config.compiled)(
            hidden,
            step.rotation,
            norms=(_norm(self.input_layernorm), _norm(attention.q_layernorm), _norm(attention.k_layernorm)),
            qkv=qkv,
            groups=config.num_query_groups,
            head_width=config.kv_channels,
            adjacent=config.rotary_pairs_adjacent,
            leads=config.rotary_leads,
        )
        attend = partial(attention.core_attention.attend, step)
        recompute = attention.checkpoint_core_attention and self.training
        attended = tensor_parallel.checkpoint(attend, False, *heads) if recompute else attend(*heads)
        return compiled(_after_attention, config.compiled)(
            hidden,
            attended.contiguous(),
            output=output,
            norm=_norm(self.pre_mlp_layernorm),
            up=up,
            down=down,
            activation=config.activation_func,
        )


def _before_attention(
    hidden: Tensor,
    rotation: Tensor,
    *,
    norms: tuple[_Norm | None, ...],
    qkv: Projection,
    groups: int,
    head_width: int,
    adjacent: bool,
    leads: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """`norms` are of the input, the queries and the keys. In `qkv`, a key and a value follow each group of queries."""
    heads = project(_normed(hidden, norms[0]), qkv).unflatten(1, (groups, -1, head_width))
    query, key, value = heads.split([heads.shape[2] - 2, 1, 1], 2)
    query = turn(_normed(query, norms[1]), rotation, adjacent=adjacent, leads=leads)
    key = turn(_normed(key, norms[2]), rotation, adjacent=adjacent, leads=leads)
    return query.flatten(1, 2), key.squeeze(2), value.squeeze(2)


def _after_attention(
    hidden: Tensor,
    attended: Tensor,
    *,
    output: Projection,
    norm: _Norm | None,
    up: Projection,
    down: Projection,
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    hidden = hidden + project(attended, output)
    return hidden + project(gate(project(_normed(hidden, norm), up), bias=None, activation=activation), down)


def _norm(module: Any) -> _Norm | None:
    return None if isinstance(module, IdentityOp) else _Norm(module.weight, module.eps)


def _normed(states: Tensor, norm: _Norm | None) -> Tensor:
    return states if norm is None else rms_norm(states, weight=norm.weight, eps=norm.eps)


def _is_plain(module: nn.Module) -> bool:
    return type(module) in _PLAIN and not is_changed(module)
