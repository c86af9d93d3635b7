"""How the kernels are tuned as a run goes: their step sizes and their metrics."""
