# The quickstart's task, learned by low-rank adapters. The reference for the KL term is the model with them off.
#   keelrl train examples/lora.yaml
algorithm: grpo
backend: dtensor

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    rank: 8
    alpha: 16
  optimizer:
    lr: 5e-4
  generation:
    max_new_tokens: 2
    temperature: 0.7

data:
  train: data/max_train.jsonl
  eval: data/max_eval.jsonl

reward: exact

grpo:
  kl_coef: 0.001

steps: 20
prompts_per_step: 4
samples_per_prompt: 8
output_dir: runs/lora
