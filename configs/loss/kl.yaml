kind: kl # distillation: KL divergence from the base model's distribution
depth: ${by_device:3,6} # drafted tokens that are trained; a drafter with a max_depth trains that many
depth_decay: 0.85 # depth d weighs this to the power d
