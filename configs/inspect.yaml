defaults:
  - common
  - _self_
  - model: smollm2_135m
  - data: default
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

examples: 3 # how many to show, from the first

hydra:
  help:
    template: |
      drafthead inspect data.path=chats.jsonl data.regenerate=false

      Settings are key=value pairs, as for train. With their defaults:

      $CONFIG
