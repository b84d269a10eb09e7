# @package _global_
defaults:
  - comparison
  - override /drafter: medusa
  - override /optimizer: adamw
