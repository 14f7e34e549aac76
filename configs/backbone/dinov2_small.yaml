# DINOv2-S, frozen.
defaults:
  - timm
  - _self_

name: facebook/dinov2-small
freeze: all
