# HumanEval (Chen et al., 2021): 164 Python functions to complete, each as the user's message.
defaults:
  - default

path: openai/openai_humaneval
usual_instruction: "Write a solution to the following problem and make sure that it passes the tests:\n```python\n{prompt}\n```"
