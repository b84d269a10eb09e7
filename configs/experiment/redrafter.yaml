# @package _global_
defaults:
  - comparison
  - override /drafter: redrafter
