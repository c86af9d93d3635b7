"""Checks that any backend's finished run gets, for faults that all its replicates would share."""
