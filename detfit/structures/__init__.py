"""The records that pass between data, models and evaluation. Only `batches` needs torch."""
