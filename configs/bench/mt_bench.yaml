# MT-Bench (Zheng et al., 2023): 80 conversations of two turns, in eight categories.
defaults:
  - default

path: HuggingFaceH4/mt_bench_prompts
turns: 2
