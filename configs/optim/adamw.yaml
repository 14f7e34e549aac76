# AdamW.
name: adamw             # adamw, sgd, muon, or any other of torch.optim or timm
lr: 2.0e-4              # the peak learning rate
backbone_lr_scale: 0.2  # the backbone's rate, as a multiple of lr
layer_decay: 1.0        # each backbone stage learns at this multiple of the next one's rate
weight_decay: 0.05      # never applied to norms and biases
momentum: 0.9           # or the first of the optimiser's betas
warmup_steps: 200       # at most a tenth of the run
final_lr_scale: 0.01    # where the cosine ends
clip_norm: 5.0          # the largest gradient norm; null: no clipping
