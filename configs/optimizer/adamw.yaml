kind: adamw
lr: 2.0e-3
weight_decay: 0.01 # on matrices only
warm_up: 0.03 # the share of the run; a linear decay follows
clip: 1.0 # the maximum gradient norm
_target_: null # a torch.optim.Optimizer in place of kind; any further keys are its options
