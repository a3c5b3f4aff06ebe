"""A workload in TRL, with the fastest settings that were found for a CPU."""

import os
import tempfile
import time
from functools import partial
from unittest.mock import patch

import torch
import trl
import trl.trainer.utils
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from benchmarks.speed import agent
from benchmarks.speed.workloads import Inputs, Workload, once_warm, reward_of, rows_of, summed


class StepMeter(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[dict] = []

    def on_step_begin(self, *_arguments, **_keywords):
        self.steps.append({"seconds": -time.perf_counter(), "row_tokens": 0, "sampled_tokens": 0})

    def on_step_end(self, *_arguments, **_keywords):
        self.steps[-1]["seconds"] += time.perf_counter()

    def count(self, compute_loss, model, batch, **keywords):
        for mask in ("attention_mask", "prompt_mask", "completion_mask"):
            self.steps[-1]["row_tokens"] += int(batch[mask].sum()) if mask in batch else 0
        if "prompt_mask" in batch:
            self.steps[-1]["sampled_tokens"] += int((batch["completion_mask"] * batch.get("tool_mask", 1)).sum())
        return compute_loss(model, batch, **keywords)


def run(workload: Workload, inputs: Inputs) -> dict:
    return summed(_steps(workload, rows_of(workload, inputs.gsm8k), inputs.model))


def run_compiled(workload: Workload, inputs: Inputs) -> dict:
    """TRL compiles the training pass, and never its sampler."""
    return once_warm(_steps(workload, 2 * rows_of(workload, inputs.gsm8k), inputs.model, torch_compile=True))


def run_with_vllm(workload: Workload, inputs: Inputs) -> dict:
    """Sample in a colocated vLLM. Starting it and its first call are outside the time, and the weight sync inside."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from trl.generation import vllm_generation

    vllm_generation.LLM = partial(_warm_engine, vllm_generation.LLM)
    steps = _steps(
        workload,
        rows_of(workload, inputs.gsm8k),
        inputs.model,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_importance_sampling_correction=False,  # It costs a pass for old logprobs, which keelrl does not make.
        generation_kwargs={"min_tokens": workload.new_tokens * workload.exact_length},
    )
    return summed(steps)


def _warm_engine(engine_class, **options):
    import vllm

    # TRL names no type, so vLLM would take the checkpoint's bfloat16.
    engine = engine_class(**options, dtype="float32")
    engine.generate({"prompt_token_ids": [1, 2, 3]}, vllm.SamplingParams(max_tokens=2, logprobs=0), use_tqdm=False)
    return engine


def _as_the_next_call(tokenizer, ids: list[int], prefix: list[int], **_keywords) -> dict:
    """Read any reply as the script's next call, so that TRL's own tool loop takes every turn."""
    number = prefix.count(tokenizer.eos_token_id) - 2  # The system's and the user's message end with one too.
    call = {"type": "function", "function": {"name": agent.read_record.__name__, "arguments": {"number": number}}}
    return {"role": "assistant", "content": tokenizer.decode(ids), "tool_calls": [call]}


def _steps(workload: Workload, rows: list[dict], model: str, **options) -> list[dict]:
    """Train on all the rows, and return the figures of each step."""
    # On CUDA, TRL runs the LM head on completion positions only. This gives a CPU the same saving.
    trl.trainer.utils._use_triton = lambda _device: True
    meter = StepMeter()
    parts = {
        "model": AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        "processing_class": AutoTokenizer.from_pretrained(model),
        "train_dataset": Dataset.from_list(rows),
        "callbacks": [meter],
    }
    turn = {"max_new_tokens": workload.new_tokens, "min_new_tokens": workload.new_tokens * workload.exact_length}
    sampling = {"max_completion_length": workload.new_tokens, "generation_kwargs": turn}
    if workload.turns > 1:
        patch("trl.trainer.grpo_trainer.parse_response", _as_the_next_call).start()
        parts["tools"] = agent.TOOLS
        sampling |= {"max_completion_length": 4096, "max_tool_calling_iterations": workload.turns - 1}
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "use_cpu": not torch.cuda.is_available(),
            "bf16": False,
            "gradient_checkpointing": False,
            "pad_to_multiple_of": None,
            "per_device_train_batch_size": workload.trl_micro_batch,
            "gradient_accumulation_steps": workload.prompts * max(1, workload.samples) // workload.trl_micro_batch,
            "learning_rate": workload.lr,
            "lr_scheduler_type": "constant",
            "max_steps": len(rows) // workload.prompts,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        if workload.samples:
            config = trl.GRPOConfig(
                **settings,
                num_generations=workload.samples,
                temperature=workload.temperature,
                beta=0.0,
                shuffle_dataset=False,
                **sampling | options,
            )
            trainer = trl.GRPOTrainer(args=config, reward_funcs=reward_of(workload), **parts)
        else:
            trainer = trl.SFTTrainer(args=trl.SFTConfig(**settings), **parts)
        trainer.compute_loss = partial(meter.count, trainer.compute_loss)
        trainer.train()
    return meter.steps
