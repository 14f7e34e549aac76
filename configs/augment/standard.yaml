defaults:
  - none
  - _self_

flip: 0.5
scale: [0.7, 1.3]
colour: 0.2
