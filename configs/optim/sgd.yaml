# SGD with momentum.
defaults:
  - adamw
  - _self_

name: sgd
lr: 0.02
backbone_lr_scale: 1.0
weight_decay: 1.0e-4
