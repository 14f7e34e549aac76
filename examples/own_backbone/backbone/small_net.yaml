_target_: my_backbone.SmallNet
width: 16
