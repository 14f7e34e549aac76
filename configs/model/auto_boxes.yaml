defaults:
  - auto
  - _self_

masks: false
