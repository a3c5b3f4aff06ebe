"""The order in which a policy and its colocated generator take a device. Nothing else sleeps or offloads for them."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import attrs

from keelrl.errors import WorkerError
from keelrl.refit.generator import RolloutGenerator

if TYPE_CHECKING:
    from keelrl.policy.driver import Policy

LOGGER = logging.getLogger("keelrl.refit")


@attrs.frozen
class Turns:
    """Each side comes to the device by itself when it is called, so a turn begins with the other side leaving.

    Only during a refit are both there, with their weights alone.
    """

    policy: Policy
    generator: RolloutGenerator
    enabled: bool
    """False if the two have devices of their own, or were planned to run at once."""

    @property
    def _waits(self) -> bool:
        """A memory plan has no room for both. Without one, as on a CPU, a side that another thread is using stays."""
        return self.policy.memory_plan is not None

    def to_policy(self) -> None:
        generator = self.generator
        if self.enabled and not generator.needs_restart and generator.lock.acquire(blocking=self._waits):
            try:
                generator.vacate()
            except WorkerError as error:  # It holds no memory now, and training does not need it.
                LOGGER.warning("The generator is gone, and will be restarted when it is next needed: %s", error)
            finally:
                generator.lock.release()

    def to_generator(self) -> None:
        if not (self.enabled and self.policy.weights_lock.acquire(blocking=self._waits)):
            self.generator.is_vacated = False
            return
        try:
            self.policy.offload_after_refit()
            self.generator.is_vacated = False
        finally:
            self.policy.weights_lock.release()

    @contextmanager
    def refitting(self) -> Iterator[None]:
        """Leave no room taken but by the weights of both, and afterwards give the device to the generator."""
        self.to_policy()
        if self.enabled:
            self.policy.offload_before_refit()
        yield
        self.to_generator()
