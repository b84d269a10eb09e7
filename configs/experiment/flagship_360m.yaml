# @package _global_
defaults:
  - comparison
  - override /drafter: redrafter_attn

model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
drafter:
  layers: null
  ngram_rows: 0
optimizer:
  lr: 4.0e-3
