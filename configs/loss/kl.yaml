kind: kl # distillation: KL divergence from the base model's distribution
depth: ${by_device:3,6} # drafted tokens that are trained; a drafter with a max_depth trains that many
depth_decay: 0.85 # the loss at depth d is weighted by this to the power d
anchors: null # train drafts from only so many random positions of a micro-batch; null is all
_target_: null # a drafthead.Loss in place of kind; any further keys are its options
