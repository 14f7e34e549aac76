# @package _global_
# python -m detfit train --config-dir examples/own_parts +experiment=own_parts
defaults: [coco_seg, _self_]

epochs: 6
data:
  train:
    dataset: {_target_: my_dataset.Discs, length: 80, seed: 0}
  val:
    dataset: {_target_: my_dataset.Discs, length: 20, seed: 100}
augment:
  vflip: 0.5
  transforms:
    - {_target_: my_augmentation.cutout, share: 0.15}
    - {_target_: torchvision.transforms.v2.RandomAutocontrast}
val:
  metrics:
    count_error: {_target_: my_metric.count_error}
  monitor: val/count_error
  mode: min
