"""GRPO on a task of reasoning-gym, which makes and grades its own problems: python examples/gym_task.py

It needs `pip install reasoning-gym`. A problem reads
"State the final answer to the following arithmetic problem: 4 - 1 =".
"""

import reasoning_gym

from keelrl_train import train

TASK = reasoning_gym.create_dataset("chain_sum", size=400, seed=0, min_terms=2, max_terms=2, min_digits=1, max_digits=1)
ENTRIES = {entry["question"]: entry for entry in TASK}  # Each problem once, so that none held out is trained on.


def gym_score(prompts, completions):
    return [TASK.score_answer(text.strip(), ENTRIES[prompt]) for prompt, text in zip(prompts, completions, strict=True)]


CONFIG = {
    "policy": {
        "model_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "optimizer": {"lr": 1e-5},
        "generation": {"max_new_tokens": 3},
    },
    "data": {"train": [{"prompt": question} for question in ENTRIES], "eval": 50},
    "reward": gym_score,
    "steps": 14,
    "prompts_per_step": 8,
    "samples_per_prompt": 8,
    "output_dir": "runs/gym",
}

if __name__ == "__main__":
    before, *_, after = train(CONFIG).metrics
    print(f"Held-out score: {before['eval_reward']:.2f} before, {after['eval_reward']:.2f} after")
