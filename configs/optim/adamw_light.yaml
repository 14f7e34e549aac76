# Narrow heads that start from nothing take a higher rate.
defaults:
  - adamw
  - _self_

lr: 2.0e-3
backbone_lr_scale: 0.15
warmup_steps: 50
