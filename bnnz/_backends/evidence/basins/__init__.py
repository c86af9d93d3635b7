"""Find the basins that annealing never entered, and weigh each on a path of its own.

On the way from the prior a narrow network settles in a broad basin, and cannot leave it by the time
that a better one outweighs it. All replicates then agree on a log Z that is far too low. An
optimiser falls into the better basin often, but says nothing of its mass.
"""
