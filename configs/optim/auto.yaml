# The plan chooses the optimiser and its rates.
defaults:
  - muon
  - _self_

name: auto
lr: auto
backbone_lr_scale: auto
warmup_steps: auto
