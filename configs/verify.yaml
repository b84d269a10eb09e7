defaults:
  - common
  - model: of_head
  - bench: default
  - tree: best_first # never auto, which may choose not to draft
  - verifier: exact
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

head: null # a folder or a Hub name; null is the latest one trained, and none is no head
lookup: false
invariant: false # with it, the output may not differ from plain decoding's even at a near tie
allow_code: false
allow_other_base: false

bench:
  built_in_limit: ${by_device:6,24}
max_new_tokens: ${by_device:32,128} # in the two tests of equality
temperature: 1.0 # in the two tests that sample
top_k: null
top_p: null
min_p: null
repetition_penalty: null # that of the model's generation config
stop: null # a string or a list; an answer ends at the first
stop_token_ids: null # besides the model's own
ignore_eos: false # continue past the model's own stop tokens

verify:
  samples: ${by_device:24,256} # continuations in the test of fit; more find a smaller bias
  sample_tokens: ${by_device:32,64} # in each
  significance: 0.001 # that test's false-positive rate
