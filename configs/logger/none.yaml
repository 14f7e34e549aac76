# Only metrics.jsonl, which is always written.
kind: none
