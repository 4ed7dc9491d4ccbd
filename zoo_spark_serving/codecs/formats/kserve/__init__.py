"""The Open Inference Protocol of KServe, Triton and MLServer."""
