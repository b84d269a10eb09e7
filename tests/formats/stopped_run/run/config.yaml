device: cpu
seed: 0
output_dir: run
init_head: null
allow_code: false
allow_other_base: false
train:
  max_steps: 4
  max_seconds: null
  batch_tokens: 128
  accumulate: 1
  held_out: 8
  checks: 2
  checkpoint_seconds: 300
  capture: true
  save_dtype: float32
evals: {}
questions: null
model:
  name: model
  dtype: auto
  quant: null
  tokenizer: null
  images: null
  device_map: null
data:
  path: chats.jsonl
  split: null
  subset: null
  columns: null
  skip_broken: false
  limit: null
  regenerate: false
  conversations: 160
  mix:
    free: 0.2
    writing: 0.17
    knowledge: 0.2
    code: 0.12
    math: 0.15
    summary: 0
    reading: 0
    translation: 0
  sampled: 0
  follow_ups: 0
  prompt_tokens: 24
  document_tokens: 1280
  answer_tokens: 128
  max_length: 2048
  batch_size: null
  seed: 0
  cache_dir: cache
loss:
  kind: kl
  depth: 3
  depth_decay: 0.85
optimizer:
  kind: adamw
  lr: 0.003
  weight_decay: 0.01
  warm_up: 0.03
  clip: 1.0
  adamw_lr: null
tree:
  kind: best_first
  nodes: null
  width: null
  depth: null
drafter:
  _target_: drafthead.drafters.medusa.Medusa
  heads: 1
  draft_vocab_size: 8
logger:
  kind: local
