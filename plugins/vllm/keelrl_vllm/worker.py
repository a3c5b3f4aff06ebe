"""One rank of a vLLM engine, inside a rollout worker."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext

from keelrl import ConfigError, GenerationConfig, RefitError
from keelrl.distributed import DistributedInitConfig, torch_distributed_init
from keelrl.refit import Manifest, RolloutSetup, RolloutWorker, Slot
from keelrl.schema import KeyProblem, suggest
from keelrl.toolkit.generation import Request, Response, StopRule
from keelrl_vllm import compat
from keelrl_vllm.arguments import engine_arguments
from keelrl_vllm.config import VllmConfig
from keelrl_vllm.weights import LiveWeights


class VllmWorker(RolloutWorker):
    """The ranks of a replica each run vLLM's scheduler on the same requests, and so stay in step."""

    def __init__(self, setup: RolloutSetup) -> None:
        super().__init__(setup)
        self.options = setup.config.section("vllm", VllmConfig)
        if self.options.tensor_parallel_size > 1:  # vLLM takes a world larger than one replica for several replicas.
            minutes = setup.config.worker_timeout_seconds / 60
            torch_distributed_init(DistributedInitConfig(distributed_timeout_minutes=minutes))
            os.environ["LOCAL_RANK"] = str(self.device.index or 0)  # vLLM takes it for an index among visible GPUs.
        with compat.random_state_kept():
            # In this context vLLM sizes its batches for the GPU, as for offline work. Its default is 2,048 tokens.
            self.engine = LLMEngine.from_engine_args(self._engine_args(), UsageContext.LLM_CLASS)
        compat.forget_eos_ids(self.engine)
        worker = compat.local_worker(self.engine)
        self._temperature = compat.Temperature(worker.get_model())
        self._weights = LiveWeights(worker)
        self._asleep: set[str] = set()

    def _engine_args(self) -> Any:
        known = [field.name for field in dataclasses.fields(EngineArgs)]
        for name in self.options.engine_kwargs:
            if name not in known:
                raise KeyProblem(f"vllm.engine_kwargs.{name}", f"vLLM has no such argument. {suggest(name, known)}")
        return EngineArgs(**engine_arguments(self.setup))

    def _require_room(self, request: Request) -> None:
        """vLLM would end the row early, as if the job had asked for that."""
        tokens, room = len(request.prompt) + request.max_new_tokens, self.engine.model_config.max_model_len
        if tokens > room:
            raise ConfigError(
                f"A row may reach {tokens} tokens, but vLLM's cache has room for {room}. Lower "
                "max_total_sequence_length, or raise vllm.gpu_memory_utilization or vllm.tensor_parallel_size."
            )

    def sample(self, requests: Sequence[Request], options: GenerationConfig, greedy: bool) -> list[Response]:
        self._temperature.value = options.temperature
        responses = [Response() for _ in requests]
        rows = [row for row, request in enumerate(requests) if request.max_new_tokens > 0]
        try:
            for row in rows:
                self._require_room(requests[row])
                prompt = tokens_input(requests[row].prompt.tolist())
                self.engine.add_request(str(row), prompt, _sampling_params(requests[row], options, greedy))
            self._run(responses, StopRule(options, self.decode))
        except BaseException:  # Such as Ctrl-C. What is left must not turn up among the next call's responses.
            self.engine.abort_request([str(row) for row in rows])
            raise
        return responses

    def _run(self, responses: list[Response], stops: StopRule) -> None:
        """Step the engine to the end. Stop strings are judged here, so that they mean what they do to any generator."""
        while self.engine.has_unfinished_requests():
            for output in self.engine.step():
                response, news = responses[int(output.request_id)], output.outputs[0]
                for token, logprobs in zip(news.token_ids, news.logprobs or (), strict=True):
                    response.tokens.append(token)
                    response.logprobs.append(logprobs[token].logprob)
                    if stops(response.tokens):
                        response.truncated = False
                        if not output.finished:
                            self.engine.abort_request([output.request_id])
                        break

    def open_weights(self, manifest: Manifest) -> Mapping[str, Slot]:
        return self._weights.open(manifest)

    def load_weight(self, name: str, tensor: Tensor) -> None:
        self._weights.load(name, tensor)

    def weights_written(self) -> None:
        self._weights.finish()
        if not self.engine.reset_prefix_cache():
            raise RefitError("vLLM kept its prefix cache, which holds keys and values of the old weights.")

    def discard_weights(self) -> bool:
        discards = self.options.sleep_level == 2 and "weights" not in self._asleep
        if discards:
            self._sleep(level=2)
        return discards

    def sleep(self) -> None:
        self._sleep(level=1)

    def _sleep(self, level: int) -> None:
        if self.setup.colocated and "weights" not in self._asleep:
            self.engine.sleep(level=level)
            self._asleep = {"weights", "kv_cache"}

    def wake(self, *, weights_only: bool = False) -> None:
        if tags := self._asleep & {"weights"} if weights_only else self._asleep:
            self.engine.wake_up(sorted(tags))
            self._asleep = self._asleep - tags

    def close(self) -> None:
        super().close()
        compat.shut_down(self.engine)


def _sampling_params(request: Request, options: GenerationConfig, greedy: bool) -> Any:
    return SamplingParams(
        temperature=0.0 if greedy else 1.0,  # The logits have been divided already.
        top_k=options.top_k or 0,
        top_p=options.top_p,
        seed=request.seed,
        max_tokens=request.max_new_tokens,
        min_tokens=min(options.min_new_tokens, request.max_new_tokens),
        stop_token_ids=list(options.stop_token_ids or ()),
        ignore_eos=True,
        logprobs=0,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
