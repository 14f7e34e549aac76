# The plan chooses the network and what is frozen.
defaults:
  - timm
  - _self_

name: auto
freeze: auto
