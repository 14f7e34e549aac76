# For heads that start from nothing and get few steps. The backbone, norms, biases and output layers stay with AdamW.
defaults:
  - adamw
  - _self_

name: muon
lr: 1.5e-3
backbone_lr_scale: 0.15
warmup_steps: 50
