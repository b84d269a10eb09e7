# @package _global_
# The head in heads/smollm2-135m-instruct: the flagship, cut down to fit in 16 MB.
defaults:
  - override /drafter: redrafter_attn

drafter:
  width: 512
  layers: 4
  ngram_rows: 8192
  ngram_width: 32
data:
  conversations: ${by_device:160,90000}
optimizer:
  lr: 4.0e-3
  weight_decay: 0.1
train:
  max_steps: 3900
  checks: 1
  save_dtype: bfloat16
