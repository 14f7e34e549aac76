# Weights & Biases; needs the extra `wandb`.
kind: wandb
project: detfit         # W&B's project
entity: null            # its team or user
offline: false          # keep the run local
