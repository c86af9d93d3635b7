"""Errors, checked and scaled data, and the temperature."""
