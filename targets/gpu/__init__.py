"""Tensor expressions on GPUs: the same loop nests, printed as OpenCL C or CUDA C++, and the code that launches them."""
