"""Find modes that a run missed, and estimate the evidence of each.

On its way from the prior, a run can settle in a broad mode, and be unable to leave it by the time
that a narrow one outweighs it. An optimiser often finds the narrow one, so one is started from many
draws of the prior (`exploration`). From its best end points, chains sample a mode, and a Student-t
distribution is fitted to their draws (`student`). It defines the mode's region, and gives a pilot
estimate of its mass (`survey`). If that shows a mode to which the run gave too little, sequential
Monte Carlo anneals from each Student-t to the posterior, with fresh random numbers (`bridge`). The
evidence is then the sum of those regions' masses and of the run's own mass outside them
(`estimation`).
"""
