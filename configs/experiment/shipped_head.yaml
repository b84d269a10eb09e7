# @package _global_
# The head in heads/smollm2-135m-instruct: the flagship, cut down to fit in 16 MB.
defaults:
  - override /drafter: redrafter_attn

data:
  conversations: ${by_device:160,90000}
optimizer:
  lr: 4.0e-3
train:
  checks: 1
  save_dtype: bfloat16
