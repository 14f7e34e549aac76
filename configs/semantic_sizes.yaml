# What `size` chooses from in semantic segmentation. detfit/tasks/semantic/recipe.py fits it to a dataset.
small:
  network: {backbone.name: resnet18.a1_in1k, model.channels: 64}
  optimiser: {optim.name: muon, optim.warmup_steps: 30}
  lr: 4.0e-3
  backbone_lr_scale: 0.06
  batch_size: 4
  image_sizes: [256, 640]   # the least and the most
  windows: [256, 256]       # likewise, for the side of a training window
  small_object: 5           # how many pixels across the thin classes should be
  samples: 2000             # training windows in the whole run
  epochs: [1, 200]
  validations: 2            # the most

medium:
  network: {backbone.name: convnext_tiny.fb_in22k_ft_in1k, model.channels: 128}
  optimiser: &adamw {optim.name: adamw, optim.warmup_steps: 200}
  lr: 6.0e-4
  backbone_lr_scale: 0.2
  batch_size: 32
  image_sizes: [512, 1536]
  windows: [512, 512]
  small_object: 8
  samples: 80000
  epochs: [6, 500]
  validations: 20

large:
  network: {backbone.name: facebook/dinov2-base, model.channels: 256}
  optimiser: *adamw
  lr: 6.0e-4
  backbone_lr_scale: 0.03
  batch_size: 32
  image_sizes: [640, 2048]
  windows: [640, 640]
  small_object: 12
  samples: 160000
  epochs: [12, 500]
  validations: 20
