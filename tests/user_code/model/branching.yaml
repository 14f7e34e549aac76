_target_: plugins.Branching
