# Narrow heads that start from nothing take a higher rate.
defaults:
  - adamw
  - _self_

lr: 1.2e-3
backbone_lr_scale: 0.25
warmup_steps: 50
