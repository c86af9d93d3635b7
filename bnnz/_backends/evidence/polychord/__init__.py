"""The PolyChord library, in a child process."""
