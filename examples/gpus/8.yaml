# Qwen3-8B in full on eight GPUs of 80 GB. FSDP2 and a vLLM replica take turns on each.
#   keelrl simulate examples/gpus/8.yaml --gpu H100
#   keelrl train examples/gpus/8.yaml
algorithm: grpo

cluster:
  bundle_ct_per_node_list: [8]

policy:
  model_name: Qwen/Qwen3-8B
  max_total_sequence_length: 8192
  optimizer:
    lr: 1e-6
  generation:
    backend: vllm
    max_new_tokens: 7168

data:
  train: openai/gsm8k:main
  eval: 0.02
  prompt_key: question
  answer_key: answer
  chat: true

reward: math

steps: 200
prompts_per_step: 128
samples_per_prompt: 8
checkpoint_every: 20
output_dir: runs/gpus-8
