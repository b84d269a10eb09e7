# @package _global_
defaults:
  - comparison
  - override /drafter: redrafter_attn

model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
evals:
  lookup: bench.limit=80 bench.transformers_prompts=0 lookup=true
