"""rmacore beside hand-tuned mpi4py, in one run. ``python -m benchmarks --help`` says how."""
