# SmolLM2's own template has no tools. A little SFT shows it one that has, and how a call is written. Most of the
# demonstrations give an estimate instead, so the model learns that it can call it, but not that it should.
#   keelrl train examples/agent/warm_up.yaml
algorithm: sft

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: tools.jinja
  optimizer:
    lr: 2e-4
  scheduler:
    name: linear

data:
  train: ../data/products_demonstrations.jsonl
  shuffle: false

steps: 16
prompts_per_step: 6
checkpoint_every: null
output_dir: runs/agent-warm-up
