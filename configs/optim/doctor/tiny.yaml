# @package optim
defaults:
  - /optim/adamw@_here_
  - _self_

lr: 2.0e-3
backbone_lr_scale: 0.15
warmup_steps: 50
