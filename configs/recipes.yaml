# How the publishers of the whole detectors fine-tune them. `lr` is their rate for steps of `batch_size` images: the plan
# lowers it for smaller steps. What a recipe leaves out comes from `defaults`.
detr:   # facebookresearch/detr
  publisher: DETR
  lr: 1.0e-4
  batch_size: 16
  settings: {optim.name: adamw, optim.backbone_lr_scale: 0.1, optim.weight_decay: 1.0e-4, optim.clip_norm: 0.1}

d_fine:   # Peterande/D-FINE, from Objects365 to another dataset
  publisher: D-FINE
  lr: 1.0e-4
  batch_size: 16
  settings:
    optim.name: adamw
    optim.backbone_lr_scale: 0.5
    optim.weight_decay: 1.0e-4
    optim.clip_norm: 0.1
    ema.decay: 0.9999

rf_detr:   # roboflow/rf-detr
  publisher: RF-DETR
  lr: 1.0e-4
  batch_size: 4
  settings:
    optim.name: adamw
    optim.backbone_lr_scale: 1.5
    optim.layer_decay: 0.8
    optim.weight_decay: 1.0e-4
    optim.clip_norm: 0.1
    ema.decay: 0.993

torchvision:   # its tutorial on fine-tuning a detector
  publisher: torchvision
  lr: 5.0e-3
  batch_size: 2
  settings: {optim.name: sgd, optim.backbone_lr_scale: 1.0, optim.weight_decay: 5.0e-4}

other_optimiser:   # SGD where the publisher has Adam, or the reverse
  publisher: null
  lr: 1.0e-4
  batch_size: 1
  settings: {optim.name: adamw, optim.backbone_lr_scale: 0.1, optim.weight_decay: 1.0e-4}

defaults:   # also for a network with new heads
  augment.copy_paste: 0.0
  optim.layer_decay: 1.0
  optim.weight_decay: 0.05
  optim.clip_norm: 5.0
  ema.decay: 0.998
