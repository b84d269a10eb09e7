# GSM8K (Cobbe et al., 2021): 1,319 word problems, asked with no examples.
defaults:
  - default

path: openai/gsm8k
subset: main
split: test
usual_instruction: "{prompt}\nPlease reason step by step, and put your final answer within \\boxed{}."
