# @package _global_
defaults:
  - comparison
  - override /drafter: eagle3

optimizer:
  lr: 5.0e-3
  adamw_lr: 2.0e-3
