defaults:
  - timm
  - _self_

name: auto
freeze: auto
