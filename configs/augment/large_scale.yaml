# Flips, colour jitter, and a wide range of scales.
defaults:
  - none
  - _self_

flip: auto              # 0.5, or 0 where a class has a side and no partner
scale: [0.1, 2.0]
colour: 0.2
