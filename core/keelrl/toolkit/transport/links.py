"""Control messages between one rank and every rank of the other side, with a deadline on each wait."""

import asyncio
import selectors
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs

from keelrl.errors import RefitError, describe
from keelrl.toolkit.transport.sockets import Address, Connection, Listener, Message, call

Result = TypeVar("Result")

_BUSY_PAUSE = 0.002
_IDLE_PAUSE = 0.1


@attrs.define
class _Peer:
    name: str
    connection: Connection | None = None
    inbox: deque[Message] = attrs.field(factory=deque)
    failure: str | None = None
    waiting_for: str | None = None
    between_refits: bool = False
    """It owes us nothing for now, so it is free to leave."""

    @property
    def gone(self) -> bool:
        return self.connection is not None and self.connection.ended

    @property
    def backed_up(self) -> bool:
        return self.connection is not None and bool(self.connection.unsent)

    def post(self, message: Message) -> None:
        if self.connection is not None:
            self.connection.post(message)

    def read(self) -> None:
        while self.connection is not None and (message := self.connection.take()) is not None:
            if "failure" in message:
                self.failure = message["failure"]
            elif "waiting_for" in message:
                self.waiting_for = message["waiting_for"]
            else:
                self.between_refits = "goodbye" in message
                self.inbox.append(message)


class Links:
    """Every wait here ends when any peer dies or reports a failure, and at the latest after `timeout_seconds`.

    A rank that has waited long tells its peers for whom, so that their errors can name the one who is really stuck.
    The keys `failure` and `waiting_for` are reserved, and `goodbye` marks a peer's last message of a refit.
    """

    def __init__(self, names: Sequence[str], timeout_seconds: float) -> None:
        self._peers = [_Peer(name) for name in names]
        self._timeout = timeout_seconds
        self._selector = selectors.DefaultSelector()
        self._closed = False
        self.everyone = range(len(names))

    async def accept(self, listener: Listener) -> None:
        """Wait until every peer has called."""

        def absent() -> list[int]:
            for rank, connection in listener.admit().items():
                self._attach(rank, connection)
            return [rank for rank in self.everyone if self._peers[rank].connection is None]

        await self._until(absent, pause=_BUSY_PAUSE)

    async def connect(self, addresses: Sequence[Address], own_rank: int) -> None:
        for rank, address in enumerate(addresses):
            self._attach(rank, await self.watch(call(address, own_rank), [rank]))

    async def send(self, message: Message, ranks: Iterable[int] | None = None) -> None:
        """Send to `ranks`, by default to everyone."""
        ranks = list(self.everyone if ranks is None else ranks)
        for rank in ranks:
            self._peers[rank].post(message)
        if any(self._peers[rank].backed_up for rank in ranks):
            await self._until(lambda: [rank for rank in ranks if self._peers[rank].backed_up], pause=_BUSY_PAUSE)

    async def receive(self, rank: int) -> Message:
        return (await self.gather([rank]))[0]

    async def gather(self, ranks: Sequence[int] | None = None) -> list[Message]:
        """Return the next message of each of `ranks`, by default of everyone."""
        awaited = self.everyone if ranks is None else ranks
        await self._until(lambda: [rank for rank in awaited if not self._peers[rank].inbox])
        return [self._peers[rank].inbox.popleft() for rank in awaited]

    def has_message(self, rank: int) -> bool:
        if not self._peers[rank].inbox:
            self._pump()
        return bool(self._peers[rank].inbox)

    async def watch(self, transfer: Awaitable[Result], ranks: Sequence[int]) -> Result:
        """Await work that depends on `ranks`, and blame them if it fails or is late."""
        future = asyncio.ensure_future(transfer)
        try:
            await self._until(lambda: [] if future.done() else ranks, wake_on=future)
        finally:
            future.cancel()
        try:
            return future.result()
        except RefitError:
            raise
        except Exception as error:
            await asyncio.sleep(_IDLE_PAUSE)  # The cause may be on its way to us, and it says more than its effect.
            self._pump()
            self._raise_if_lost(ranks)
            raise RefitError(f"The exchange with {self._names(ranks)} failed: {describe(error)}") from error

    def report(self, error: BaseException) -> None:
        """Tell everyone why this rank gives up, without waiting."""
        self._announce({"failure": str(error) if isinstance(error, RefitError) else describe(error)})

    def close(self) -> None:
        self._closed = True
        self._selector.close()
        for peer in self._peers:
            if peer.connection is not None:
                peer.connection.socket.close()

    def _attach(self, rank: int, connection: Connection) -> None:
        peer = self._peers[rank]
        peer.connection = connection
        self._selector.register(connection.socket, selectors.EVENT_READ, peer)
        peer.read()

    def _announce(self, message: Message) -> None:
        for peer in self._peers:
            peer.post(message)

    def _pump(self) -> None:
        if self._closed:
            raise RefitError("The engine was finalized in the middle of a refit.")
        while events := self._selector.select(0):
            for key, _ in events:
                key.data.connection.fill()
                key.data.read()
                if key.data.gone:
                    self._selector.unregister(key.fileobj)
        for peer in self._peers:
            if peer.connection is not None and peer.connection.unsent:
                peer.connection.flush()

    async def _until(
        self, late: Callable[[], Sequence[int]], pause: float = _IDLE_PAUSE, wake_on: asyncio.Future[Any] | None = None
    ) -> None:
        if not late():
            return
        start, timeout, announced = time.monotonic(), self._timeout, False
        while True:
            self._pump()
            if not (ranks := late()):
                break
            self._raise_if_lost(ranks)
            waited = time.monotonic() - start
            if waited >= timeout:
                raise RefitError(f"Gave up on {self._names(ranks, with_excuses=True)} after {timeout:g} s.")
            if waited >= timeout / 2 and not announced:
                self._announce({"waiting_for": self._names(ranks)})
                announced = True
            await self._sleep(min(pause, timeout - waited), wake_on)
        if announced:
            self._announce({"waiting_for": None})

    async def _sleep(self, seconds: float, wake_on: asyncio.Future[Any] | None) -> None:
        """Sleep, but no longer than until a socket has news or `wake_on` is done."""
        loop, woken, descriptor = asyncio.get_running_loop(), asyncio.Event(), self._selector.fileno()
        timer = loop.call_later(seconds, woken.set)
        loop.add_reader(descriptor, woken.set)
        if wake_on is not None:
            wake_on.add_done_callback(lambda _: woken.set())
        try:
            await woken.wait()
        finally:
            timer.cancel()
            loop.remove_reader(descriptor)

    def _raise_if_lost(self, awaited: Sequence[int]) -> None:
        losses = []
        for rank, peer in enumerate(self._peers):
            if peer.failure is not None:
                losses.append(f"{peer.name} gave up: {peer.failure}")
            elif peer.gone and (rank in awaited or not peer.between_refits):
                losses.append(f"{peer.name} died or closed its engine.")
        if losses:
            raise RefitError(" ".join(losses))

    def _names(self, ranks: Iterable[int], with_excuses: bool = False) -> str:
        return " and ".join(
            f"{peer.name} (itself waiting for {peer.waiting_for})" if with_excuses and peer.waiting_for else peer.name
            for peer in (self._peers[rank] for rank in ranks)
        )
