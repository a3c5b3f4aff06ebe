# SmolLM2 learns to score answers to "max(69, 43) = " from pairs. rlhf.yaml then trains a policy against it.
#   keelrl train examples/reward_model.yaml
algorithm: reward_model

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer:
    lr: 1e-4
  scheduler:
    name: linear

data:
  train: data/ranked_train.jsonl
  eval: data/ranked_eval.jsonl

steps: 30
prompts_per_step: 12
output_dir: runs/reward_model
