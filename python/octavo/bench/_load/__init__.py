"""The parts of `octavo bench serve`: workloads, the client, figures, saved results and plots."""
