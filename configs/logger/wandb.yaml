kind: wandb # Weights & Biases, besides the local files
project: drafthead
entity: null # null, here and below, leaves it to W&B's own settings, such as WANDB_ENTITY
group: null
name: null
mode: null # online or offline
