"""The measures of benchmark.py, and the stock stack that they compare with."""
