# @package _global_
defaults:
  - comparison
  - override /drafter: redrafter_attn

model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
optimizer:
  lr: 4.0e-3
