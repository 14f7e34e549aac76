defaults:
  - none
  - _self_

flip: 0.5
scale: [0.1, 2.0]
colour: 0.2
