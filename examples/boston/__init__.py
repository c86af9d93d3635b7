"""The parts of the Boston study."""
