# auto without the masks.
defaults:
  - auto
  - _self_

masks: false
