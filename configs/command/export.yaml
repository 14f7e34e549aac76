# @package _global_
checkpoint: null    # a run folder or a checkpoint
output: null        # MODEL.onnx, or MODEL.safetensors for the weights alone
batch: null         # a number, or any: the graph takes that many images, resized already; null: one image of any size
fixed: false        # true, or your images' [height, width]: a graph of fixed shapes, for TensorRT and the like
fp16: false         # the network's layers in float16
