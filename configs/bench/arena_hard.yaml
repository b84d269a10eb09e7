# Arena-Hard v0.1 (Li et al., 2024): 500 hard requests from Chatbot Arena.
defaults:
  - default

path: lmarena-ai/arena-hard-auto-v0.1
