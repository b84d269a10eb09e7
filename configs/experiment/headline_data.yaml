# @package _global_
# What `headline` and `headline_redrafter` share: SmolLM3-3B, and its data in both thinking modes.
model:
  name: HuggingFaceTB/SmolLM3-3B
  chat_template_kwargs: {enable_thinking: false} # which has the shorter system prompt
data:
  conversations: ${by_device:160,30000}
  reasoning_tokens: 768
  # A tenth of the conversations reason, which gives over a quarter of the tokens.
  thinking_modes: [{}, {}, {}, {}, {}, {}, {}, {}, {}, {enable_thinking: true}]
train:
  checks: 1
  save_dtype: bfloat16
