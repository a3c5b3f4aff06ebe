# GRPO through the endpoint: the agent's model finds out that calling the tool pays. Run warm_up.yaml first.
#   keelrl train examples/agent/train.yaml
algorithm: grpo

policy:
  model_name: runs/agent-warm-up/final
  optimizer:
    lr: 2e-5
  generation:
    max_new_tokens: 28
    temperature: 0.8

data:
  train: ../data/products_train.jsonl
  eval: ../data/products_eval.jsonl

agent: agent.py:solve

steps: 4
prompts_per_step: 3
samples_per_prompt: 6
output_dir: runs/agent
