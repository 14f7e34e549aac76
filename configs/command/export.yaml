# @package _global_
checkpoint: null    # a run folder or a checkpoint
output: null        # MODEL.onnx, or MODEL.safetensors for the weights alone
