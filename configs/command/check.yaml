# @package _global_
output: null        # the report's JSON file; null: check.json in run_dir
