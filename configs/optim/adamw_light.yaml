# Narrow heads that start from nothing take a higher rate.
defaults:
  - adamw
  - _self_

lr: 1.0e-3
warmup_steps: 50
