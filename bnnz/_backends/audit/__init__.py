"""Checks on the finished run of any backend, for faults that all its replicates would share."""
