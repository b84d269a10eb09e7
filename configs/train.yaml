defaults:
  - common
  - _self_
  - model: smollm2_135m
  - data: default
  - loss: kl
  - optimizer: auto
  - tree: best_first # for validation
  - drafter: redrafter
  - logger: local
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

resume: false # continue from the checkpoint in output_dir, if there is one
init_head: null # a head to fine-tune, as a folder or a Hub name; it takes the place of drafter
allow_code: false # let that head import a drafter from outside this package
allow_other_base: false # let it move to other weights of the same sizes, such as a fine-tune

train:
  max_steps: ${by_device:80,null} # null follows the model's size; see docs/training.md
  max_seconds: null # with a limit, the schedule follows whichever of the two ends first
  batch_tokens: ${by_device:384,12288} # prompts and answers, packed into one micro-batch
  accumulate: 1 # micro-batches in a step, in each process
  held_out: ${by_device:8,128} # answers for validation; at most a tenth of the data
  checks: ${by_device:2,4} # how many validations the run has
  checkpoint_seconds: 300 # besides those at each validation and when stopped; 0 is every step
  capture: true # on a GPU, run the step as a CUDA graph
  save_dtype: float32 # of the saved head

# Evaluations of the new head, each as name: "settings of eval.py". The experiments have some.
evals: {}
questions: null # their bench.path; null is the built-in prompts
