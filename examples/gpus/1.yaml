# Qwen3-8B on one GPU of 80 GB. Only adapters train, and the built-in sampler generates.
#   keelrl simulate examples/gpus/1.yaml --gpu H100
#   keelrl train examples/gpus/1.yaml
algorithm: grpo

policy:
  model_name: Qwen/Qwen3-8B
  max_total_sequence_length: 4096
  lora:
    rank: 32
  optimizer:
    lr: 1e-5
  generation:
    max_new_tokens: 3072

data:
  train: openai/gsm8k:main
  eval: 0.02
  prompt_key: question
  answer_key: answer
  chat: true

reward: math

steps: 200
prompts_per_step: 16
samples_per_prompt: 8
checkpoint_every: 20
output_dir: runs/gpus-1
