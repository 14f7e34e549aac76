# @package _global_
output: null        # the report's JSON file; null: doctor.json in run_dir
