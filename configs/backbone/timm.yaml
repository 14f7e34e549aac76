kind: timm
name: resnet18.a1_in1k
pretrained: true
weights: null         # a local file, in place of the download
freeze: 2
