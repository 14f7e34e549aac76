defaults:
  - large_scale
  - _self_

copy_paste: 0.5
