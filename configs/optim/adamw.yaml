name: adamw
lr: 2.0e-4
backbone_lr_scale: 0.2
layer_decay: 1.0        # each backbone stage learns at this multiple of the next one's rate
weight_decay: 0.05      # never applied to norms and biases
momentum: 0.9           # AdamW's first beta
warmup_steps: 200       # at most a tenth of the run
final_lr_scale: 0.01    # where the cosine ends
clip_norm: 5.0
