kind: wandb
project: detfit
entity: null
offline: false
