# HumanEval (Chen et al., 2021): 164 Python functions to complete, each as the user's message.
defaults:
  - default

path: openai/openai_humaneval
