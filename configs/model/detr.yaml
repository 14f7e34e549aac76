# @package _global_
defaults:
  - _self_
  - override /backbone: builtin
  - override /optim: adamw_finetune

loss_group_size: 2
model:
  kind: transformers
  name: facebook/detr-resnet-50   # on the hub, or a folder that save_pretrained wrote
  resize: null                    # null: as the model's own processor does it
  default_size: null
  auxiliary_loss: true
  score_threshold: 0.0
