"""The report of scripts/gpu_report.py: what is checked and timed on a GPU, and how."""
