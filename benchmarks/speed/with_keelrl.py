"""A workload through `keelrl train`, with its defaults."""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.speed.workloads import MODEL, Workload, reward_of
from keelrl.toolkit.cpu import matmul
from keelrl_train import train


def run(workload: Workload, rows: list[dict], model: str = MODEL, **keys) -> dict:
    generation = {
        "max_new_tokens": workload.new_tokens,
        "min_new_tokens": workload.new_tokens * workload.exact_length,
        "temperature": workload.temperature,
    }
    policy = {"model_name": model, "precision": "float32", "optimizer": {"lr": workload.lr}, "generation": generation}
    grpo = {"samples_per_prompt": workload.samples, "reward": reward_of(workload)}
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        steps = train(
            policy=policy,
            data={"train": str(data), "shuffle": False},
            steps=workload.steps,
            prompts_per_step=workload.prompts,
            checkpoint_every=None,
            output_dir=f"{folder}/run",
            **(grpo if workload.samples else {"algorithm": "sft"}) | keys,
        ).metrics
    totals = {key: sum(step.get(key, 0) for step in steps) for key in steps[0] if key.startswith("seconds/")}
    seconds = sum(step["step_seconds"] for step in steps)
    return {"seconds": seconds, "response_length": steps[0].get("response_length"), **totals}


def run_without_onednn(workload: Workload, rows: list[dict]) -> dict:
    """Run on the matmul library that TRL has."""
    matmul.onednn_is_faster = lambda: False
    return run(workload, rows)


def run_untuned(workload: Workload, rows: list[dict]) -> dict:
    """Run without the tricks that pay only on a CPU."""
    os.environ["KEELRL_CPU_TUNING"] = "0"
    return run(workload, rows)
