"""report.html: one self-contained page about a run or an evaluation."""
