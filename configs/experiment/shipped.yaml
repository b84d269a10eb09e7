# @package _global_
# The head in heads/smollm2-135m-instruct: the flagship, cut down to fit in 16 MB.
defaults:
  - override /drafter: redrafter_attn

drafter:
  width: 512
  layers: null
  ngram_rows: 0
optimizer:
  lr: 4.0e-3
train:
  max_steps: 1800
  checks: 1
  save_dtype: bfloat16
