"""From files to pixels: decoding, bands, ranges, the block cache, fingerprints. Nothing here imports torch."""
