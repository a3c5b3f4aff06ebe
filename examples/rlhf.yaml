# GRPO against the model that reward_model.yaml trains.
#   keelrl train examples/reward_model.yaml && keelrl train examples/rlhf.yaml
algorithm: grpo

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer:
    lr: 2e-5
  generation:
    max_new_tokens: 2
    temperature: 0.7

data:
  train: data/max_train.jsonl
  eval: data/max_eval.jsonl

reward:
  - model: runs/reward_model/final
  - function: exact # Only measures.
    weight: 0

steps: 20
prompts_per_step: 4
samples_per_prompt: 8
output_dir: runs/rlhf
