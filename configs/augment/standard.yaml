# Flips, and scale and colour jitter.
defaults:
  - none
  - _self_

flip: auto              # 0.5, or 0 where a class has a side and no partner
scale: [0.55, 1.25]
colour: 0.2
