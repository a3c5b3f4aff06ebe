# SmolLM2-135M learns to finish "min(69, 43) = " from SmolLM2-360M, with no reward and no answers.
#   keelrl train examples/distill.yaml
algorithm: distill
teacher: HuggingFaceTB/SmolLM2-360M-Instruct

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer:
    lr: 3e-5
  generation:
    max_new_tokens: 2
    temperature: 0.7

data:
  train: data/min_train.jsonl
  eval: data/min_eval.jsonl
  answer_key: chosen

reward: exact # Only measures.

steps: 15
prompts_per_step: 8
samples_per_prompt: 2
output_dir: runs/distill
