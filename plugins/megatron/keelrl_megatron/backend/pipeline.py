"""Run packs through Megatron's schedules."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import unwrap_model
from torch import Tensor

from keelrl import device
from keelrl.toolkit.packing import Pack
from keelrl.toolkit.worker import PackPart, Pass, Scores, score_targets
from keelrl_megatron.compat.pipeline import KnownShapesCommunicator
from keelrl_megatron.model.router import Router

Consumer = Callable[[int, Scores], Tensor | None]


class Pipeline:
    """This rank's stages, as the wrapped `chunks` that Megatron's schedules take."""

    def __init__(self, chunks: Sequence[Any], aux_loss_coeff: float) -> None:
        self._chunks, self._aux_loss_coeff = list(chunks), aux_loss_coeff
        self._config = unwrap_model(chunks[0]).config
        self._config.finalize_model_grads_func = _sum_gradients
        self._groups = ProcessGroupCollection.use_mpu_process_groups()
        self._sequence_ranks: int = self._config.tensor_model_parallel_size if self._config.sequence_parallel else 1

    def run(self, packs: Sequence[Pack], pass_options: Pass, loss_for: Consumer) -> None:
        parts = [
            PackPart(pack, device.default_device(), self._groups.cp, self._sequence_ranks, pass_options.observe)
            for pack in packs
        ]
        balance = pass_options.backward and self._aux_loss_coeff > 0
        if balance:
            self._weigh_aux_loss(packs)

        def forward_step(indices: Iterator[int], chunk: Any) -> tuple[Tensor, Any]:
            index = next(indices)
            part, stage = parts[index], unwrap_model(chunk)
            filler = self._filler(packs[index], part) if balance else None
            # The wrappers' own forward would only cast the hidden states to float32.
            return stage(part.tokens, part.positions, part, filler), partial(finish, index, stage)

        def finish(index: int, stage: Any, hidden: Tensor) -> tuple[Tensor, Tensor, None]:
            part = parts[index]
            own = score_targets(
                hidden[part.sources],
                stage.head,
                part.targets,
                stage.vocabulary,
                pass_options.temperature,
                pass_options.entropy,
            )
            loss = loss_for(index, part.all_scores(own))
            return hidden.new_zeros(()) if loss is None else loss, torch.zeros((), dtype=torch.int), None

        for chunk in self._chunks:
            if chunk.training != pass_options.backward:
                chunk.train(pass_options.backward)
            if pass_options.backward:
                chunk.zero_grad_buffer()
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(range(len(parts))) for _ in self._chunks],
            model=self._chunks,
            num_microbatches=len(parts),
            seq_length=1,  # Unused: each pack has its own.
            micro_batch_size=1,
            forward_only=not pass_options.backward,
            **self._communication(parts),
        )

    def _communication(self, parts: Sequence[PackPart]) -> dict[str, Any]:
        if self._groups.pp.size() == 1:
            return {}
        shapes = [(len(part.tokens) // self._sequence_ranks, 1, self._config.hidden_size) for part in parts]
        communicator = KnownShapesCommunicator(self._groups.pp, self._config, shapes)
        return {"p2p_communicator": communicator, "pg_collection": self._groups}

    def _weigh_aux_loss(self, packs: Sequence[Pack]) -> None:
        tokens = torch.tensor(sum(map(_real_tokens, packs)), device=device.default_device())
        dist.all_reduce(tokens, group=parallel_state.get_data_parallel_group())
        weight = self._aux_loss_coeff / max(1, int(tokens))
        for module in (module for chunk in self._chunks for module in chunk.modules()):
            if isinstance(module, Router):
                module.balance_weight = weight

    def _filler(self, pack: Pack, part: PackPart) -> Tensor:
        first: int = self._groups.cp.rank() * len(part.tokens)
        return torch.arange(first, first + len(part.tokens), device=part.tokens.device) >= _real_tokens(pack)


def _real_tokens(pack: Pack) -> int:
    return len(pack) if len(pack.targets.ids) else 0


def _sum_gradients(chunks: list[Any], _token_count: Tensor, **options: Any) -> None:
    """Reduce the gradients without dividing them: each pack's loss is already its share of the whole."""
    finalize_model_grads(chunks, None, **options)
