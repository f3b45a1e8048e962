"""A command on every row of a file. `job` has the steps, and the other modules have their parts."""
