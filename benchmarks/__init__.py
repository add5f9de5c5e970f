"""Benchmarks, each run from the repository root as `python -m benchmarks.NAME`. They report; they assert no speed."""
