# @package _global_
# The README's flagship for SmolLM3-3B. questions= names the Spec-Bench file.
defaults:
  - headline_data
  - override /drafter: redrafter_attn

drafter:
  width: 1536
data:
  conversations: ${by_device:160,64000}
  # Few long prompts, whose tokens take time and are not learned
  mix: {summary: 0.015, reading: 0.015, translation: 0.02}
  follow_ups: 0.03
  reasoning_tokens: 512
  thinking_modes: [{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {},
                   {enable_thinking: true}]
optimizer:
  weight_decay: 0.3
train:
  max_steps: 3700
