# @package _global_
# The docs' flagship for SmolLM2-1.7B-Instruct. questions= names the Spec-Bench file.
defaults:
  - override /drafter: redrafter_attn

model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
drafter:
  width: 1536
data:
  conversations: ${by_device:160,80000}
optimizer:
  weight_decay: 0.3
train:
  max_steps: 5000
  checks: 1
  save_dtype: bfloat16
