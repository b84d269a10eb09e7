# @package _global_
# A flagship within 16 MB that trains in a minute. `shipped_head` makes the one in heads/.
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
