"""How long a step takes when its tools wait: python -m benchmarks.episodes"""

import asyncio
import math
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from keelrl.testing import tiny_model
from keelrl_train import Feedback, train

PROMPTS, SAMPLES, STEPS = 4, 4, 3


def measure(folder: Path, turns: int, wait: Callable[[], float], style: str) -> list[tuple[float, float]]:
    """Return the seconds of each step, and those that its slowest episode spent in its tool."""
    waits: list[float] = []

    class Plain:
        waited = 0.0

        def reset(self, row):
            return row["prompt"]

        def step(self, reply):
            time.sleep(self.draw())
            return Feedback("|", reward=len(set(reply)))

        def draw(self):
            self.waited += (seconds := wait())
            return seconds

        def close(self):
            waits.extend([self.waited] if self.waited else [])

    class Async(Plain):
        async def step(self, reply):
            await asyncio.sleep(self.draw())
            return Feedback("|", reward=len(set(reply)))

    episodes = PROMPTS * SAMPLES
    environment = {"factory": Async if style == "async" else Plain, "threads": episodes if style == "threads" else 0}
    metrics = train(
        policy={"model_name": folder / "model", "generation": {"max_new_tokens": 4}},
        data={"train": [{"prompt": f"{number}?"} for number in range(PROMPTS)]},
        environment=environment | {"max_turns": turns},
        steps=1 if style == "lockstep" else STEPS,
        prompts_per_step=PROMPTS,
        samples_per_prompt=SAMPLES,
        checkpoint_every=None,
        output_dir=folder / f"{turns}-{style}",
    ).metrics
    assert all(line["turns"] == turns for line in metrics)
    return [(line["step_seconds"], max(waits[n * episodes :][:episodes])) for n, line in enumerate(metrics)]


def main() -> None:
    chance = random.Random(0)
    cases = {
        "2 turns of 0.5 s": (2, lambda: 0.5, ("lockstep", "threads", "async")),
        "8 log-normal turns": (8, lambda: chance.lognormvariate(math.log(0.2), 1), ("threads", "async")),
    }
    with tempfile.TemporaryDirectory() as name:
        tiny_model("llama", Path(name) / "model")
        for case, (turns, wait, styles) in cases.items():
            for style in styles:
                steps = measure(Path(name), turns, wait, style)
                seconds, ratio = median(step for step, _ in steps), max(step / slowest for step, slowest in steps)
                print(f"{case:<20}{style:<10}median step {seconds:5.2f} s, at worst {ratio:.2f} x its slowest episode")


if __name__ == "__main__":
    main()
