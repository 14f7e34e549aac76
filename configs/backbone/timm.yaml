# A timm network, by its name.
kind: timm            # set by the chosen option
name: resnet18.a1_in1k   # any timm pyramid network (ResNet, ConvNeXt, Swin, ...) or plain ViT, or a DINOv2
pretrained: true      # false: random weights, and no download
weights: null         # a local state dict in timm's names, in place of the download
drop_path: 0.0        # stochastic depth; needs loss_group_size
freeze: 2
