# @package _global_
defaults:
  - comparison
  - override /drafter: redrafter

evals:
  greedy: bench.limit=80
