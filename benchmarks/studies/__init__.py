"""The studies that benchmarks/evidence.py runs, one to a file."""
