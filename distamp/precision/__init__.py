"""Which floating-point type computes, and the loss scale that makes fp16 safe."""
