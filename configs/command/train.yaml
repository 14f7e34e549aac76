# @package _global_
recipe: null        # a run folder or a checkpoint, whose settings this run starts from
