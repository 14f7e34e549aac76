# large_scale, and objects pasted from other images.
defaults:
  - large_scale
  - _self_

copy_paste: 0.5
