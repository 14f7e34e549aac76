# @package _global_
# DETR, from COCO weights; needs the extra `transformers`.
defaults:
  - _self_
  - override /backbone: builtin
  - override /optim: auto

loss_group_size: 2
model:
  kind: transformers
  name: facebook/detr-resnet-50   # on the hub, or a folder that save_pretrained wrote
  resize: null                    # null: as the model's own processor does it
  default_size: null
  queries: auto         # the most objects that it finds in an image; null: as published; auto: more for crowded images
  auxiliary_loss: true  # also train on each decoder layer's output; changes no prediction
  score_threshold: 0.0
