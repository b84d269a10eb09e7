# @package _global_
# One flagship for both of SmolLM3-3B's thinking modes. questions= names the Spec-Bench file.
defaults:
  - override /drafter: redrafter_attn

model:
  name: HuggingFaceTB/SmolLM3-3B
data:
  thinking_modes: [{enable_thinking: false}, {enable_thinking: true}]
loss:
  depth: 8
train:
  checks: 1
  save_dtype: bfloat16
evals:
  greedy: bench.limit=80 bench.transformers_prompts=0 model.chat_template_kwargs.enable_thinking=false
  invariant: >-
    bench.limit=80 bench.transformers_prompts=0 model.chat_template_kwargs.enable_thinking=false
    invariant=true
  math: >-
    bench.category=math_reasoning bench.transformers_prompts=0
    model.chat_template_kwargs.enable_thinking=false
  thinking: >-
    bench.category=math_reasoning bench.limit=20 bench.transformers_prompts=0
    model.chat_template_kwargs.enable_thinking=true max_new_tokens=2048 temperature=0.6 top_p=0.95
