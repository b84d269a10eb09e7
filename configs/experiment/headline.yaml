# @package _global_
# The flagship for SmolLM3-3B, in 15 minutes on an H200. questions= names the Spec-Bench file.
defaults:
  - headline_data
  - override /drafter: redrafter_attn

optimizer:
  weight_decay: 0.1
train:
  max_steps: 2100
evals:
  greedy: bench.limit=80 bench.transformers_prompts=0 tree=best_first tree.depth=5
  lookup: ${.greedy} lookup=true
  invariant: ${.greedy} invariant=true
  batch_16: bench.limit=80 bench.batch_size=16
  math: bench.category=math_reasoning bench.transformers_prompts=0 tree=best_first tree.depth=9
  thinking: >-
    bench.category=math_reasoning bench.limit=20 bench.transformers_prompts=0
    model.chat_template_kwargs.enable_thinking=true max_new_tokens=2048 temperature=0.6 top_p=0.95
    tree=best_first tree.width=8 tree.depth=7
