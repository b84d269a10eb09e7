# @package _global_
# The flagship of the README, for SmolLM3-3B. questions= names the Spec-Bench file.
defaults:
  - smollm3_3b

model:
  chat_template_kwargs: {enable_thinking: false} # a shorter system prompt, to write prompts after
data:
  conversations: 30000
  reasoning_tokens: 768
  # A tenth of the conversations reason, which is over a quarter of the tokens.
  thinking_modes: [{}, {}, {}, {}, {}, {}, {}, {}, {}, {enable_thinking: true}]
loss:
  depth: 6
