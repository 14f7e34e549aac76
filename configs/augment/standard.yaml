defaults:
  - none
  - _self_

flip: 0.5
scale: [0.55, 1.25]
colour: 0.2
