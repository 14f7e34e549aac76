# For a detector that is pretrained as a whole.
defaults:
  - adamw
  - _self_

lr: 1.0e-4
backbone_lr_scale: 0.1
weight_decay: 1.0e-4
