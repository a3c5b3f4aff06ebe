"""One rank of a vLLM engine, inside a rollout worker."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from keelrl import GenerationConfig, RefitError, device
from keelrl.distributed import DistributedInitConfig, torch_distributed_init
from keelrl.refit import Manifest, RolloutSetup, RolloutWorker, Slot
from keelrl.schema import KeyProblem, suggest
from keelrl.toolkit.generation import Request, Response, StopRule
from keelrl_vllm import compat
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
            self.engine = LLMEngine.from_engine_args(self._engine_args())
        compat.forget_eos_ids(self.engine)
        worker = compat.local_worker(self.engine)
        self._temperature = compat.Temperature(worker.get_model())
        self._weights = LiveWeights(worker)
        self._asleep: set[str] = set()

    def _engine_args(self) -> Any:
        config, options = self.setup.config, self.options
        known = [field.name for field in dataclasses.fields(EngineArgs)]
        for name in options.engine_kwargs:
            if name not in known:
                raise KeyProblem(f"vllm.engine_kwargs.{name}", f"vLLM has no such argument. {suggest(name, known)}")
        arguments = {
            "model": str(self.setup.pretrained.folder()),
            "hf_overrides": dict(config.hf_config_overrides),
            "trust_remote_code": config.trust_remote_code,
            "dtype": str(self.dtype).removeprefix("torch."),
            "seed": config.seed,
            "max_model_len": config.max_total_sequence_length,
            "max_num_seqs": config.generation.batch_size,
            "tensor_parallel_size": options.tensor_parallel_size,
            "distributed_executor_backend": "external_launcher" if options.tensor_parallel_size > 1 else "uni",
            "gpu_memory_utilization": options.gpu_memory_utilization,
            "enable_prefix_caching": options.enable_prefix_caching,
            "enforce_eager": options.enforce_eager,
            "enable_sleep_mode": self.setup.colocated and device.has_cuda(),
            "logprobs_mode": "raw_logprobs",
            "skip_tokenizer_init": True,
            "generation_config": "vllm",
            "disable_log_stats": True,
            "use_tqdm_on_load": False,
            "disable_custom_all_reduce": True,  # It needs to see its peers' GPUs, and a Ray actor sees only its own.
        }
        if self.device.type == "cuda" and options.tensor_parallel_size == 1:  # Otherwise it takes the first GPU.
            arguments["device_ids"] = [self.device.index]
        return EngineArgs(**arguments | dict(options.engine_kwargs))

    def sample(self, requests: Sequence[Request], options: GenerationConfig, greedy: bool) -> list[Response]:
        self._temperature.value = options.temperature
        responses = [Response() for _ in requests]
        rows = [row for row, request in enumerate(requests) if request.max_new_tokens > 0]
        try:
            for row in rows:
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

    def sleep(self) -> None:
        if self.setup.colocated and "weights" not in self._asleep:
            self.wake()  # vLLM ignores the order to sleep while any part of it does.
            self.engine.sleep(level=1)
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
