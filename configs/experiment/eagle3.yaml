# @package _global_
defaults:
  - comparison
  - override /drafter: eagle3

optimizer:
  lr: 5.0e-3
  adamw_lr: 2.0e-3
evals:
  greedy: bench.limit=80 bench.transformers_prompts=0 tree=best_first tree.depth=5
