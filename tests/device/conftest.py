"""These tests need cuda-bindings, NVRTC, NVIDIA's cuda.h and g++. None needs a GPU."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("cuda") else ["test_*.py"]
