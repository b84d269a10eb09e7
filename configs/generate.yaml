defaults:
  - common
  - _self_
  - model: of_head
  - tree: auto
  - verifier: exact
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

head: null # a folder or a Hub name; null is the latest one trained, and none is no head
# As in eval.yaml
lookup: false
invariant: false
allow_code: false
allow_other_base: false

max_new_tokens: 256
temperature: 0.0
top_k: null
top_p: null
repetition_penalty: null # that of the model's generation config
min_p: null
seed: null # a fresh one
stop: null # a string or a list; the text ends before the first
stop_token_ids: null # besides the model's own
ignore_eos: false
logprobs: false # after the text, a line for each token: its log-probability, its id and its text
tools: null # a JSON file of tool schemas, for the chat template

hydra:
  help:
    template: |
      drafthead generate "Why is the sky blue?" head=DIR

      The prompt is the argument that is not a setting, or prompt=TEXT, or else the standard input.
      Settings are key=value pairs, as for eval. With their defaults:

      $CONFIG
