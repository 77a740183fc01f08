"""Recordings of robot-control-stack."""
