# The settings of `drafthead bench`.
defaults:
  - common
  - _self_
  - shape: smollm2_135m
  - loss: kl
  - drafter: redrafter_attn
  - optimizer: auto
  - model: of_head
  - bench: default
  - tree: auto
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# On `shape` and `drafter`, with random weights: kernels, step, experts, training.
# On `model.name` and `head`, with the prompts of `bench`: peers, batches, startup, vllm.
parts: [kernels, step, peers]
repeats: ${by_device:3,20} # timings of each thing; the median counts

rows: ${by_device:[1,8],[1,16,64]} # tokens in the kernels' inputs; for experts, nodes
context: 512 # tokens in the KV cache, for the kernels and the step
batch_size: 1 # of the step
lookup: false

train_tokens: ${by_device:384,12288} # in a training step
train_length: 384 # of each of its examples

head: none
allow_code: false
allow_other_base: false
max_new_tokens: ${by_device:32,128}
peers: ${by_device:[eager,prompt_lookup],[eager,compiled,prompt_lookup]} # also: assisted
peer_prompts: 4
assistant: null # for assisted: a smaller model with the same tokenizer

# Sampling, in peers, batches and vllm
temperature: 0.0
top_k: null
top_p: null
min_p: null
repetition_penalty: 1.0
stop: null # a string or a list; an answer ends at the first
stop_token_ids: null # besides the model's own
ignore_eos: false # continue past the model's own stop tokens

batch_sizes: ${by_device:[1,4],[1,4,16,64]}
contexts: [0] # prompts are lengthened to so many tokens; 0 leaves them as they are
fills: 4 # prompts for each batch slot
chain_lengths: [0] # that vLLM drafts, each in an engine of its own; 0 is the one that export prints
