# PPO teaches SmolLM2 to finish prompts like "max(69, 43) = ". The critic starts as a copy of the model.
#   keelrl train examples/ppo.yaml
algorithm: ppo

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer:
    lr: 2e-5
  generation:
    max_new_tokens: 2
    temperature: 0.7

ppo:
  critic:
    optimizer:
      lr: 5e-5

data:
  train: data/max_train.jsonl
  eval: data/max_eval.jsonl

reward: exact

steps: 20
prompts_per_step: 4
samples_per_prompt: 8
output_dir: runs/ppo
