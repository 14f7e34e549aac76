kind: timm
name: resnet18.a1_in1k
pretrained: true
weights: null         # a local file, in place of the download
drop_path: 0.0        # stochastic depth; needs loss_group_size
freeze: 2
