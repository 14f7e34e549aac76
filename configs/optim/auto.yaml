# The plan chooses the optimiser and its rates: for a whole detector, its publisher's.
defaults:
  - muon
  - _self_

name: auto
lr: auto
backbone_lr_scale: auto
layer_decay: auto
weight_decay: auto
warmup_steps: auto
clip_norm: auto
