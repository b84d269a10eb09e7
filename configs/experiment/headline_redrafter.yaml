# @package _global_
# The paper's ReDrafter, briefly trained on the data of `headline`.
defaults:
  - headline
  - override /drafter: redrafter
