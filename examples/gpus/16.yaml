# Qwen3-8B in full on two nodes of eight GPUs. One trains while vLLM samples the next step on the other.
#   keelrl simulate examples/gpus/16.yaml --gpu H100
#   keelrl train examples/gpus/16.yaml
algorithm: grpo

cluster:
  address: auto
  bundle_ct_per_node_list: [8]
  generator_bundle_ct_per_node_list: [8]

policy:
  model_name: Qwen/Qwen3-8B
  max_total_sequence_length: 8192
  optimizer:
    lr: 1e-6
  generation:
    backend: vllm
    max_new_tokens: 7168
    refit:
      bucket_size: 536870912 # Eight senders share it.

data:
  train: openai/gsm8k:main
  eval: 0.02
  prompt_key: question
  answer_key: answer
  chat: true

reward: math

grpo:
  max_staleness: 1

steps: 200
prompts_per_step: 128
samples_per_prompt: 8
checkpoint_every: 20
output_dir: runs/gpus-16
