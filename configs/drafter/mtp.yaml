# A new layer of the kind inside Qwen3.5. To fine-tune a model's own, set init_head to that model.
_target_: drafthead.drafters.mtp.MTP
draft_vocab_size: ${by_device:4096,32768} # the commonest tokens of the data; null is all
