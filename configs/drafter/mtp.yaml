# A new multi-token prediction (MTP) layer, like Qwen3.5's.
# To fine-tune a model's own layer instead, set init_head to that model.
_target_: drafthead.drafters.mtp.MTP
draft_vocab_size: ${by_device:4096,32768} # the commonest tokens of the data; null is all
