"""Run each side of each comparison in turn, in a process of its own, and print ratios as a table and as JSON."""

import argparse
import json
from pathlib import Path

from benchmarks.speed.isolation import measure
from benchmarks.speed.rollout import at_first_release
from benchmarks.speed.workloads import WORKLOADS, rows_of

HEADLINES = ("zero-shot", "few-shot")
VARIANTS = {"without oneDNN": "with_keelrl:run_without_onednn", "without CPU tuning": "with_keelrl:run_untuned"}


def beside_trl(name: str, gsm8k: str | None) -> dict:
    workload, rows = WORKLOADS[name], rows_of(WORKLOADS[name], gsm8k)

    def compared(theirs: dict, ours: dict) -> dict:
        ratio = theirs["seconds"] / ours["seconds"]
        if name == "uneven":  # The two sides draw different responses, so compare the time for a token.
            ratio *= ours["response_length"] / theirs["response_length"]
        return {"baseline": theirs, "keelrl": ours, "ratio": ratio, "target": workload.target}

    theirs, ours = measure("with_trl:run", workload, rows), measure("with_keelrl:run", workload, rows)
    result = compared(theirs, ours)
    if workload.samples and workload.exact_length:
        result["limit"] = measure("parts:matmul_limit", name, gsm8k)
    variants = {label: compared(theirs, measure(function, workload, rows)) for label, function in VARIANTS.items()}
    if name in HEADLINES:
        variants["TRL with vLLM"] = compared(measure("with_trl:run_with_vllm", workload, rows), ours)
        del variants["TRL with vLLM"]["target"]  # The targets are set against TRL's own sampler.
    return result | {"variants": variants}


def pair(function: str, baseline: tuple, ours: tuple, target: float, scale: float = 1) -> dict:
    sides = {"baseline": measure(function, *baseline), "keelrl": measure(function, *ours)}
    return sides | {"ratio": scale * sides["baseline"]["seconds"] / sides["keelrl"]["seconds"], "target": target}


def rollout(gsm8k: str | None) -> dict:
    """vLLM would take many minutes. It is stopped early, and set against keelrl's time for as many tokens."""
    ours, released = measure("rollout:submitted", None, gsm8k), at_first_release(gsm8k)
    vllm = measure("rollout:submitted", "vllm", gsm8k, ours["seconds"] / 5)
    vllm["tokens"] = len(vllm.pop("token_seconds"))
    as_far = ours | {"seconds": ours.pop("token_seconds")[vllm["tokens"] - 1]}
    variants = {
        "vLLM": {"baseline": vllm, "keelrl": as_far, "ratio": vllm["seconds"] / as_far["seconds"], "target": 1},
        "zero-shot batch": {"ratio": released["zero_shot_seconds"] / ours["zero_shot_seconds"], "target": 1},
    }
    ratio = released["seconds"] / ours["seconds"]
    return {"baseline": released, "keelrl": ours, "ratio": ratio, "target": 1.5, "variants": variants}


def run_case(name: str, gsm8k: str | None) -> dict:
    if name == "rollout":
        return rollout(gsm8k)
    if name == "sampler":
        return pair("parts:sampler", ("vllm", gsm8k), ("hf", gsm8k), target=1)
    if name == "megatron":
        return pair("parts:training_pass", ("dtensor", 2, gsm8k), ("megatron", 2, gsm8k), target=1 / 1.25)
    if name == "tenfold":
        return pair("parts:training_pass", ("dtensor", 2, gsm8k), ("dtensor", 20, gsm8k), target=1, scale=10)
    if name == "overhead":
        return {"keelrl": measure("parts:overhead", gsm8k)}
    if name == "planning":
        return {"keelrl": measure("parts:planning")}
    return beside_trl(name, gsm8k)


def table_row(name: str, result: dict) -> str:
    def side(key: str) -> str:
        return f"{result[key]['seconds']:.1f} s, {result[key]['peak_gib']:.1f} GiB" if key in result else ""

    ratio = verdict = limit = ""
    if "ratio" in result:
        ratio = f"{result['ratio']:.2f}"
    if "target" in result:
        verdict = f"{result['target']:.3g}: {'met' if result['ratio'] >= result['target'] else 'missed'}"
    if "limit" in result:
        limit = f"{result['limit']['seconds'] / result['keelrl']['seconds']:.0%}"
    return f"| {name} | {side('baseline')} | {side('keelrl')} | {ratio} | {verdict} | {limit} |"


def main() -> None:
    cases = [*WORKLOADS, "sampler", "rollout", "megatron", "tenfold", "overhead", "planning"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=cases, help=f"any of {', '.join(cases)}; by default all")
    parser.add_argument("--gsm8k", help="GSM8K's train.jsonl; by default, made-up problems of about its lengths")
    parser.add_argument("--json", type=Path, default=Path("runs/speed.json"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    options.json.parent.mkdir(parents=True, exist_ok=True)
    results = {}
    print("| Case | Baseline | keelrl | Ratio | Target | Of the matmul limit |\n|---|---|---|---|---|---|")
    for name in options.cases:
        results[name] = run_case(name, options.gsm8k)
        variants = {f"{name}, {label}": each for label, each in results[name].get("variants", {}).items()}
        for label, result in {name: results[name], **variants}.items():
            print(table_row(label, result), flush=True)
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
