defaults:
  - common
  - _self_
  - model: of_head
  - bench: default
  - tree: auto
  - verifier: exact
  - logger: local
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

head: null # a folder or a Hub name; null is the latest one trained, and none is no head
lookup: false # also draft what followed earlier occurrences of the latest tokens
invariant: false # batch invariance: plain decoding's output in half precision too, at a cost
allow_code: false # let the head import a drafter from outside this package
allow_other_base: false # let it run on other weights of the same sizes, such as a fine-tune

mode: live # or replay, which only counts steps, against answers that are written once
cache_dir: outputs/cache # for those answers
report: true # write report.html and its figures

max_new_tokens: ${by_device:64,256}
temperature: 0.0
top_k: null
top_p: null
min_p: null
repetition_penalty: null # that of the model's generation config
stop: null # a string or a list; an answer ends at the first
stop_token_ids: null # besides the model's own
ignore_eos: false # continue past the model's own stop tokens
