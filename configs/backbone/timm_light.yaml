# Trains only the last two stages, for a laptop.
defaults:
  - timm
  - _self_

freeze: 3
