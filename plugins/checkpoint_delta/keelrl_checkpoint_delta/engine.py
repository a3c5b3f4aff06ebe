"""Send each tensor as a patch to the last refit, through another transport."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import attrs
from torch import Tensor

from keelrl import CheckpointEngine, ConfigError, load_transport
from keelrl_checkpoint_delta.base import Base


@attrs.frozen
class Contact:
    """What `prepare` returns."""

    inner: Any
    version: str | None


class DeltaEngine(CheckpointEngine):
    """The transport `delta`. `inner` names the transport that carries the patches, which gets all other keywords.

    Calling `prepare` and `init_` again keeps the base, so peers can change: everything is sent if any of them has
    another base, or none.
    """

    def __init__(
        self, bucket_size: int, *, inner: str = "collective", timeout_seconds: float | None = None, **inner_kwargs: Any
    ) -> None:
        if timeout_seconds is not None:
            if not timeout_seconds > 0:
                raise ConfigError(f"timeout_seconds must be positive, not {timeout_seconds!r}.")
            self.timeout_seconds = timeout_seconds
        self._new_inner = partial(load_transport(inner), bucket_size=bucket_size, **inner_kwargs)
        self._inner = self._new_inner()
        self._prepared = False
        self._base: Base | None = None
        self._version: str | None = None

    def prepare(self) -> Contact:
        if self._prepared:
            self._inner.finalize()
            self._inner = self._new_inner()
        self._prepared = True
        return Contact(self._configured_inner().prepare(), self._version)

    def init_policy_process_group(self, *, metadata: Sequence[Any], **ranks: Any) -> None:
        if any(contact.version != self._version for contact in metadata):
            self._base = self._version = None
        self._configured_inner().init_policy_process_group(metadata=[contact.inner for contact in metadata], **ranks)

    def init_rollout_process_group(self, *, metadata: Sequence[Any], **ranks: Any) -> None:
        self._configured_inner().init_rollout_process_group(metadata=[contact.inner for contact in metadata], **ranks)

    async def send_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        with self._refit() as base:
            await self._inner.send_weights(base.encode(weights))

    async def receive_weight_batches(self) -> AsyncIterator[list[tuple[str, Tensor]]]:
        with self._refit() as base:
            batches = self._inner.receive_weight_batches()
            try:
                async for batch in batches:
                    yield [base.decode(label, data) for label, data in batch]
            finally:
                if isinstance(batches, AsyncGenerator):  # So that the senders hear at once of a failure here.
                    await batches.aclose()

    def finalize(self) -> None:
        self._base = self._version = None
        self._inner.finalize()

    def _configured_inner(self) -> CheckpointEngine:
        inner = self._inner
        inner.timeout_seconds = self.timeout_seconds
        inner.sender_names, inner.receiver_names = self.sender_names, self.receiver_names
        return inner

    @contextlib.contextmanager
    def _refit(self) -> Iterator[Base]:
        """Hand out the next base. It is patched in place, so after a failure there is none."""
        base, inner = Base(self._base), self._configured_inner()
        self._base = self._version = None
        sent, received = inner.bytes_sent, inner.bytes_received
        try:
            yield base
        finally:
            self.bytes_sent += inner.bytes_sent - sent
            self.bytes_received += inner.bytes_received - received
        self._base, self._version = base, base.seal()
