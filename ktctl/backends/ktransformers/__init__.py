"""KTransformers: SGLang on the GPUs, with kt-kernel running the experts on the CPU."""
