defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

format: null # the command's first word
head: null # a folder or a Hub name
model:
  name: null # the model that the head was made for
output_dir: null # outputs/FORMAT
overwrite: false # replace an earlier export
dtype: auto # the base model's own, and float32 for apple; or float16, bfloat16, float32
depth: null # drafted tokens: 5, or for vllm the best that training found; a block drafter gives all
allow_other_base: false # let trtllm join the head to a fine-tune of its base model

trtllm:
  tp: 1 # tensor-parallel ranks
  pp: 1 # pipeline stages
  embedding_dim: null # 0 splits the embedding by tokens, 1 by channels; null copies it
  quant: null # int8 or int4, of the base model's layers
  beams: 5
  greedy: true # false builds an engine that samples

hydra:
  help:
    template: |
      drafthead export vllm head=DIR           a head for vLLM, and the command that serves it
      drafthead export apple head=DIR          a ReDrafter head, for Apple's implementation
      drafthead export speculators head=DIR    EAGLE-3 or a block drafter, in speculators' format
      drafthead export trtllm head=DIR         Llama or Qwen2 with its ReDrafter head
      drafthead export trtllm model.name=NAME  Llama, Qwen2 or CogVLM alone
      drafthead export gguf model.name=NAME    Llama, Jais or Jais2, for llama.cpp

      Settings are key=value pairs. With their defaults:

      $CONFIG
