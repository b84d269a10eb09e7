# @package _global_
# The fastest flagship for SmolLM2-135M-Instruct. questions= names the Spec-Bench file.
defaults:
  - override /drafter: redrafter_attn

drafter:
  width: 768
data:
  conversations: ${by_device:160,90000}
loss:
  depth: 8
train:
  checks: 1
  save_dtype: bfloat16
tree:
  depth: 9
