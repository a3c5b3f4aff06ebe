"""The suite must fail transports that are broken."""

import pytest
import torch

from keelrl import RefitError
from keelrl.testing.transport import TransportConformance, check_transport
from keelrl_checkpoint_ipc import IpcEngine

pytestmark = pytest.mark.slow


class LosesEmptyTensors(IpcEngine):
    async def send_weights(self, weights):
        await super().send_weights((name, tensor) for name, tensor in weights if tensor.numel())


class LosesTheSignOfZero(IpcEngine):
    async def send_weights(self, weights):
        await super().send_weights((name, tensor + 0 if "zero" in name else tensor) for name, tensor in weights)


class KeepsTensorsWithoutCopying(IpcEngine):
    async def send_weights(self, weights):
        await super().send_weights(list(weights))


class TakesAFailureForTheEnd(IpcEngine):
    async def receive_weight_batches(self):
        try:
            async for batch in super().receive_weight_batches():
                yield batch
        except RefitError:
            return


class NamesNobody(IpcEngine):
    def peer_name(self, rank, *, sender):
        return "a peer"


class CountsNothing(IpcEngine):
    bytes_sent = bytes_received = property(lambda self: 0, lambda self, count: None)


class CastsToFloat32(IpcEngine):
    async def send_weights(self, weights):
        await super().send_weights(
            (name, tensor.float() if tensor.dtype == torch.bfloat16 else tensor) for name, tensor in weights
        )


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (LosesEmptyTensors, "last and empty"),
        (LosesTheSignOfZero, "negative zero"),
        (KeepsTensorsWithoutCopying, "layers.0.weight"),
        (CastsToFloat32, "torch.bfloat16.odd"),
    ],
)
def test_wrong_tensors_are_found(engine, message):
    with pytest.raises(AssertionError, match=message):
        check_transport(engine)


def test_an_engine_that_counts_nothing_is_found():
    suite = TransportConformance()
    suite.transport = CountsNothing
    with pytest.raises(AssertionError, match="bytes_sent"):
        suite.test_many_senders_reach_few_receivers()


@pytest.mark.parametrize(
    ("engine", "message"),
    [(TakesAFailureForTheEnd, "Expected a RefitError"), (NamesNobody, "does not name policy rank 1")],
)
def test_a_hidden_fault_is_found(engine, message):
    suite = TransportConformance()
    suite.transport = engine
    with pytest.raises(AssertionError, match=message):
        suite.test_a_killed_sender_is_named()
