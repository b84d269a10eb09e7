# Alpaca (Taori et al., 2023): instructions, each with its input.
defaults:
  - default

path: tatsu-lab/alpaca
limit: 80 # of 52,002
