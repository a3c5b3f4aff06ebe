"""A policy's own generator: started beside it, refitted when its weights change, and restarted if it dies."""

from __future__ import annotations

import logging
import weakref
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from keelrl import discovery
from keelrl.cluster import Cluster
from keelrl.completions.result import Completion, OnTokens
from keelrl.config import GenerationConfig
from keelrl.data import BatchedDataDict, GenerationOutputSpec
from keelrl.errors import RefitError
from keelrl.policy.turns import Turns
from keelrl.refit.generator import RolloutGenerator
from keelrl.refit.manifest import KvScales
from keelrl.refit.synchronizer import RefitReport, Synchronizer
from keelrl.toolkit.clusters.local import LocalCluster
from keelrl.toolkit.clusters.torchrun import TorchrunCluster
from keelrl.toolkit.generation.sequence import Submission

if TYPE_CHECKING:
    from keelrl.policy.driver import Policy

LOGGER = logging.getLogger("keelrl.refit")


class SeparateGenerator:
    """Where both locks are needed, the policy's `weights_lock` is taken before the generator's."""

    def __init__(self, policy: Policy, cluster: Cluster) -> None:
        generator_class = cast(type[RolloutGenerator], discovery.load_generator(str(policy.config.generation.backend)))
        self._policy: Policy = weakref.proxy(policy)  # A cycle would keep a dropped policy's workers running.
        self._colocated = cluster is policy.cluster
        config = policy.config
        if self._colocated:
            policy.offload_after_refit()  # A generator starts awake.
            if policy.memory_plan is not None:
                config = config.from_dict(config.to_dict() | {"max_memory_bytes": policy.memory_plan.generator_bytes})
        if config.generation.concurrent and self._colocated and isinstance(cluster, LocalCluster | TorchrunCluster):
            # Training runs in a thread of the same process, and may not wait for the GPU while a graph is recorded.
            keys = config.to_dict()
            config = config.from_dict(keys | {"generation": keys["generation"] | {"cuda_graphs": False}})
        self.generator = generator_class(cluster, config, policy.tokenizer, colocated=self._colocated)
        self.generator.take_device = partial(type(self)._take_device, weakref.proxy(self))
        self.turns = Turns(self._policy, self.generator, self._colocated and not config.generation.concurrent)
        self.generator.version = None  # The policy may have been resumed, or transformed.
        self._kv_scales: KvScales = {}
        self._synchronizer = self._new_synchronizer()

    @property
    def version(self) -> int | None:
        return self.generator.version

    def generate(
        self, data: BatchedDataDict[Any], options: GenerationConfig, greedy: bool, allow_stale: bool = False
    ) -> BatchedDataDict[GenerationOutputSpec]:
        """Generate from the policy's weights. With `allow_stale`, any whole version does, and training goes on."""
        if not self._catch_up(allow_stale) and not self.generator.is_vacated:
            self.turns.to_generator()
        with self.generator.turn():
            return self.generator.sample(data, options, greedy)

    def submit(self, submission: Submission, on_tokens: OnTokens | None, allow_stale: bool) -> Future[Completion]:
        self._catch_up(allow_stale)
        return self.generator.enqueue(submission, on_tokens)

    def refit(self, kv_scales: KvScales | None = None) -> RefitReport:
        """Send the policy's present weights. Scales, once given, go with every later refit too."""
        with self._policy.weights_lock, self.generator.lock, self.turns.refitting():
            self._rejoin()
            if kv_scales is not None:
                self._synchronizer.check(kv_scales)
                self._kv_scales = {name: float(scale) for name, scale in kv_scales.items()}
            self.generator.version, self.generator.has_discarded = None, False
            try:
                report = self._synchronizer.refit(self._kv_scales)
            except RefitError:
                self.generator.needs_restart = "rollout" in self._synchronizer.ended
                raise
            self.generator.version = self._policy.weights_version
            return report

    def sleep(self) -> None:
        self.turns.to_policy()

    def release_policy_memory(self) -> None:
        """Let go of the policy's weights before they are offloaded."""
        with self._policy.weights_lock:
            self._synchronizer.release_policy_memory()

    def shutdown(self) -> None:
        self.generator.shutdown()

    def _catch_up(self, allow_stale: bool) -> bool:
        """Refit if the generator's weights will not do, and say whether that was so."""
        if allow_stale and self.version is not None:
            return False
        with self._policy.weights_lock:
            behind = self.version != self._policy.weights_version
            if behind:
                self.refit()
            return behind

    def _take_device(self) -> None:
        if not (self.generator.has_discarded and self._catch_up(allow_stale=False)):
            self.turns.to_generator()

    def _rejoin(self) -> None:
        if self.generator.needs_restart:
            LOGGER.warning("Restarting the workers of the %s generator.", self.generator.name)
            if self._colocated:
                self._policy.offload_after_refit()
            self.generator.restart()
            self.turns.to_policy()
        if self._synchronizer.rollout is not self.generator.workers:
            self._synchronizer.disconnect()
            self._synchronizer = self._new_synchronizer()

    def _new_synchronizer(self) -> Synchronizer:
        return Synchronizer(
            self._policy.workers, self.generator.workers, self._policy.config.generation, self._colocated
        )
