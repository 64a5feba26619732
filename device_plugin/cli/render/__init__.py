"""Turns values into text, JSON and pictures. Text from a host stays text in each."""
