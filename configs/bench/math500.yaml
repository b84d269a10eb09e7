# MATH-500 (Lightman et al., 2023): 500 competition problems of MATH's test set.
defaults:
  - gsm8k # for its usual_instruction

path: HuggingFaceH4/MATH-500
subset: null
split: test
