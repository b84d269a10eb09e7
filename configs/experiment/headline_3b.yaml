# @package _global_
# The README's flagship for SmolLM3-3B, in 22 minutes on an H200.
# questions= names the Spec-Bench file.
defaults:
  - headline_data
  - override /drafter: redrafter_attn
  - override /loss: regression

model:
  quant: ${by_device:null,w8a8} # for the data and training; the evaluations undo it
drafter:
  width: 1536
  bigram_dropout: ${by_device:0,0.4}
data:
  conversations: ${by_device:160,60000}
  # Few long prompts, whose tokens take time and are not learned
  mix: {summary: 0.015, reading: 0.015, translation: 0.02}
  follow_ups: 0.03
  reasoning_tokens: 512
  thinking_modes: [{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {},
                   {enable_thinking: true}]
optimizer:
  lr: 2.0e-3
  weight_decay: 0.3
train:
  max_steps: 5300
evals:
  greedy: model.quant=null bench.limit=80 bench.transformers_prompts=0
  lookup: ${.greedy} lookup=true
  invariant: ${.lookup} invariant=true
  batch_16: ${.greedy} bench.batch_size=16
  math: ${.lookup} bench.category=math_reasoning
  thinking: >-
    ${.math} bench.limit=20 model.chat_template_kwargs.enable_thinking=true max_new_tokens=2048
    temperature=0.6 top_p=0.95
